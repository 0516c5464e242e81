// The address says what is shown: #thread-2, or #turn-12, which /changed, /saw, /cause, /item=N or /name=X may follow.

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
  const [link, ending = ""] = location.hash.split("/");
  const turn = turnsByLink.get(link);
  byId("results").hidden = true;
  byId("menu").ariaExpanded = false;
  if (!Object.hasOwn(TABS, ending) || !turn) inspector.close();
  current = turn;
  if (!turn) {
    const isFirst = shown === undefined;
    show([...threads.values()].find((thread) => thread.link === link) ?? null);
    return isFirst || main.focus({ preventScroll: true });
  }
  if (shown !== turn.thread || !byId(link.slice(1))) show(turn.thread, turn.place);
  const element = byId(link.slice(1));
  main.querySelector(".current")?.classList.remove("current");
  element.classList.add("current");
  main.querySelector(".chart").show(turn);
  const item = wantedIn(turn, ending);
  const found = item && reveal(element, item);
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: Object.hasOwn(TABS, ending) ? "nearest" : "start" });
  if (found && ending.startsWith("item=") && box.value) highlight(found, box.value.trim())?.scrollIntoView({ block: "center" });
  if (Object.hasOwn(TABS, ending)) inspect(turn, ending);
  else if (item && !found) inspect(turn, "saw"), reveal(inspector, item);
}

function wantedIn(turn, ending) {
  const [key, value] = ending.split("=");
  if (key === "item") return items[value]?.output ?? items[value];
  if (key === "name") return newIn(turn).find((item) => encodeURIComponent(itemName(item)) === value);
  if (key === "cause" && !turn.miss) return largestIn(turn);
}

/** Once the reader has scrolled away from the current turn, the chart and the keys follow. */
function followScroll() {
  const top = main.querySelector(".chart.small")?.getBoundingClientRect().bottom;
  const isInView = (element) => element.getBoundingClientRect().bottom > top && element.getBoundingClientRect().top < innerHeight;
  const element = current && byId(current.link.slice(1));
  if (!top || inspector.open || (element && isInView(element))) return;
  const first = [...main.querySelectorAll(".turn")].find(isInView);
  if (first) main.querySelector(".chart").show((current = first.turn));
}

function move(by, isWanted = () => true) {
  const listed = shown?.turns ?? turns;
  const start = current ? listed.indexOf(current) : -1;
  const next = (by > 0 ? listed.slice(start + 1) : listed.slice(0, Math.max(start, 0)).reverse()).find(isWanted);
  if (next) go(next.link + (inspector.open ? `/${location.hash.split("/")[1]}` : ""));
}

function toggleFolds() {
  const folds = current ? [...byId(current.link.slice(1)).querySelectorAll(".strip")] : [];
  const isOpen = folds.every((fold) => fold.open);
  folds.forEach((fold) => (isOpen ? (fold.open = false) : fold.unfold()));
}

const KEYS = {
  "/": () => (inspector.close(), box.focus(), box.select()),
  "?": () => byId("keys").togglePopover(),
  j: () => move(1),
  k: () => move(-1),
  n: () => move(1, markOf),
  p: () => move(-1, markOf),
  c: () => current && go(`${current.link}/changed`),
  s: () => current && go(`${current.link}/saw`),
  e: toggleFolds,
  o: () => go("#"),
};

function searchKey(event) {
  const stops = [box, ...byId("results").querySelectorAll("a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) stops[stops.indexOf(event.target) + step]?.focus();
  else if (event.key === "Enter" && event.target === box) stops[1]?.click();
  else if (event.key === "Escape") (byId("results").hidden = true), main.focus({ preventScroll: true });
  else return;
  event.preventDefault();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === box || byId("results").contains(event.target)) return searchKey(event);
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});
addEventListener("hashchange", route);
addEventListener("scrollend", followScroll);
for (const kind of ["input", "focus"]) box.addEventListener(kind, () => search(box.value.trim()));
main.addEventListener("pointerdown", () => (byId("results").hidden = true));
inspector.addEventListener("click", (event) => event.target === inspector && inspector.close());
inspector.addEventListener("close", () => {
  if (current && !inspector.open && Object.hasOwn(TABS, location.hash.split("/")[1])) history.replaceState(null, "", current.link);
});
byId("skip").addEventListener("click", () => main.focus({ preventScroll: true }));
byId("menu").addEventListener("click", ({ target }) => (target.ariaExpanded = target.ariaExpanded !== "true"));
byId("threads").addEventListener("click", () => (byId("menu").ariaExpanded = false));
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
fill(byId("tree"), null, threadTree());
route();
