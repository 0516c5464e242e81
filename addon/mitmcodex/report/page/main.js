// The address says what is shown: #thread-2, or #turn-12, which /changed, /saw, /cause, /item=N, /action=N or /name=X may
// follow, and then /find=WORDS.

const main = byId("main");
const box = byId("search");
const inspector = byId("inspector");
let shown; // the thread on the page, or null for the overview
let current; // the turn that keys act on

function go(link) {
  if (location.hash === link) route();
  else location.hash = link;
}

function show(thread, place) {
  shown = thread;
  main.replaceChildren(h(".view", null, thread ? threadView(thread, place) : overview()));
  for (const link of byId("tree").querySelectorAll("a")) link.ariaCurrent = link.hash === (thread?.link ?? "") ? "page" : null;
  byId("outline").replaceChildren(h("div", null, outline(thread)));
  document.title = `${main.querySelector("h1").textContent} · mitmcodex`;
  scrollTo(0, 0);
}

function route() {
  const [link, ending = "", find = ""] = location.hash.split("/");
  const turn = turnsByLink.get(link);
  closePopups();
  if (!Object.hasOwn(TABS, ending) || !turn) inspector.close();
  current = turn;
  if (!turn) {
    const isFirst = shown === undefined;
    show([...threads.values()].find((thread) => thread.link === link) ?? null);
    if (link && !shown) main.firstChild.prepend(notice("fault", `This report has no ${link.replace(/^#turn-/, "turn #")}.`, "Here is its overview."));
    return isFirst || main.focus({ preventScroll: true });
  }
  const wanted = wantedIn(turn, ending);
  const home = turn.thread.owners.get(wanted)?.turn ?? turn; // an output stands with its call
  if (shown !== turn.thread || !elementOf(turn) || !elementOf(home)) show(turn.thread, home.place);
  const element = elementOf(turn) ?? elementOf(home);
  main.querySelector(".current")?.classList.remove("current");
  element.classList.add("current");
  main.querySelector(".chart").show(turn);
  let found = wanted && reveal(elementOf(home), wanted);
  (found?.querySelector("summary") ?? element).focus({ preventScroll: true });
  (found ? elementOf(home) : element).scrollIntoView({ block: Object.hasOwn(TABS, ending) ? "nearest" : "start" });
  if (Object.hasOwn(TABS, ending)) inspect(turn, ending);
  else if (wanted && !found) inspect(turn, "saw"), (found = reveal(inspector, wanted));
  found?.scrollIntoView({ block: "nearest" });
  const words = new URLSearchParams(find).get("find");
  if (words) highlight(found ?? element, (box.value = words))?.scrollIntoView({ block: "center" });
}

const elementOf = (turn) => byId(turn.link.slice(1));

function wantedIn(turn, ending) {
  const [key, value] = ending.split("=");
  if (key === "item") return items[Number(value)];
  if (key === "action") return actions[Number(value)];
  if (key === "name") return newIn(turn).findLast((item) => encoded(itemName(item)) === value) ?? largestIn(turn);
  if (key === "cause" && !turn.miss) return largestIn(turn);
}

function closePopups() {
  byId("results").hidden = true;
  byId("menu").ariaExpanded = false;
}

/** Once the reader has scrolled away from the current turn, the chart and the keys follow. */
function followScroll() {
  const top = main.querySelector(".chart.small")?.getBoundingClientRect().bottom;
  const isInView = (element) => element.getBoundingClientRect().bottom > top && element.getBoundingClientRect().top < innerHeight;
  const element = current && elementOf(current);
  if (!top || inspector.open || (element && isInView(element))) return;
  const first = [...main.querySelectorAll(".turn")].find(isInView);
  if (first) main.querySelector(".chart").show((current = first.turn));
}

function move(by, listed, isWanted = () => true, linkOf = (turn) => turn.link) {
  const start = current ? listed.indexOf(current) : listed.indexOf((shown?.turns ?? listed)[0]) - (by > 0);
  const next = (by > 0 ? listed.slice(start + 1) : listed.slice(0, start).reverse()).find(isWanted);
  if (next) go(inspector.open ? `${next.link}/${location.hash.split("/")[1]}` : linkOf(next));
}

/** Goes to the next turn with a mark, in whichever thread, and opens what failed there. */
const moveToMark = (by) => move(by, turnsInOrder, (turn) => hasFailed(turn) || markOf(turn), (turn) => (turn.failures[0] ?? turn).link);

function toggleFolds() {
  const folds = current ? [...elementOf(current).querySelectorAll(".strip")] : [];
  const isOpen = folds.every((fold) => fold.open);
  folds.forEach((fold) => (isOpen ? (fold.open = false) : fold.unfold()));
}

const KEYS = {
  "/": () => (inspector.close(), box.focus(), box.select()),
  "?": () => byId("keys").togglePopover(),
  j: () => move(1, shown?.turns ?? turnsInOrder),
  k: () => move(-1, shown?.turns ?? turnsInOrder),
  n: () => moveToMark(1),
  p: () => moveToMark(-1),
  c: () => current && go(`${current.link}/changed`),
  s: () => current && go(`${current.link}/saw`),
  e: toggleFolds,
  o: () => go("#"),
};

function searchKey(event) {
  const stops = [box, ...byId("results").querySelectorAll("a, button")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) stops[stops.indexOf(event.target) + step]?.focus();
  else if (event.key === "Enter" && event.target === box) stops[1]?.click();
  else return;
  event.preventDefault();
}

function leavePopup(event) {
  if (byId("menu").ariaExpanded === "true") byId("menu").focus();
  else if (event.target === box || !byId("results").hidden) ((current && elementOf(current)) ?? main).focus({ preventScroll: true });
  else return;
  closePopups();
  event.preventDefault();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") return leavePopup(event);
  if (event.target === box || byId("results").contains(event.target)) return searchKey(event);
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});
addEventListener("hashchange", route);
addEventListener("scrollend", followScroll);
for (const kind of ["input", "focus"]) box.addEventListener(kind, () => search(box.value.trim()));
main.addEventListener("pointerdown", closePopups);
addEventListener("focusin", ({ target }) => {
  if (target !== box && !byId("results").contains(target)) byId("results").hidden = true;
  if (target === box || main.contains(target)) byId("menu").ariaExpanded = false;
});
inspector.addEventListener("click", (event) => event.target === inspector && inspector.close());
inspector.addEventListener("close", () => {
  if (current && !inspector.open && Object.hasOwn(TABS, location.hash.split("/")[1])) history.replaceState(null, "", current.link);
});
byId("skip").addEventListener("click", () => main.focus({ preventScroll: true }));
byId("menu").addEventListener("click", ({ target }) => {
  target.ariaExpanded = target.ariaExpanded !== "true";
  byId("tree").querySelector("a").focus();
});
byId("threads").addEventListener("click", ({ target }) => target.closest("a") && closePopups());
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
fill(byId("tree"), null, threadTree());
route();
