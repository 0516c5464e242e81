// A thread as a chat. An action stands with its output, in the turn that asked for it.

const STRETCH = 40; // turns that are drawn at a time
const LONG_TEXT = 4000;
const LONG_OUTPUT = 200_000;

const tokensOf = (item) => (item.tokens ? `${item.measured ? "" : "~"}${brief(item.tokens)}` : "");

function pictures(item) {
  const shown = (source) =>
    source.startsWith("data:image/") ? h("img", { src: source, alt: "An image in the conversation" }) : h("p.faint", null, source);
  return (item.images ?? []).map((index) => shown(texts[index]));
}

function verbatim(text, limit = LONG_OUTPUT) {
  const rest = () => verbatim(text.slice(limit), 10 * limit);
  return [
    text && h("pre", { tabindex: 0 }, text.slice(0, limit)),
    text.length > limit && folded(".more", `${whole(text.length - limit)} more characters`, rest),
  ];
}

function strip(item, label, name, body, extra) {
  const size = h(item.tokens >= 2000 ? "span.size.large" : "span.size", { title: "Tokens. ~ marks an estimate." }, tokensOf(item));
  const element = folded(`.strip.${item.kind}`, [h("span.label", null, label), h("span.name", null, name), extra, size], body);
  element.shows = [item];
  return element;
}

/** Without a turn, or for a call that stands in another, the item is shown bare. */
function itemView(item, turn) {
  const use = turn?.uses?.get(item);
  if (use) return useView(use);
  if (item.kind === "call" || item.kind === "output") return [strip(item, item.kind, itemName(item), () => verbatim(item.text)), pictures(item)];
  if (item.kind === "reasoning" && !item.text) return null;
  if (item.kind !== "user" && item.kind !== "assistant") {
    const name = item.kind === "reasoning" ? item.text.replaceAll("**", "").slice(0, 200) : item.title;
    return [strip(item, item.kind, name, () => verbatim(item.text)), pictures(item)];
  }
  const isLong = item.text.length > (item.kind === "user" ? LONG_TEXT : LONG_OUTPUT);
  const text = isLong ? verbatim(item.text, LONG_TEXT) : item.kind === "user" ? item.text : markdown(item.text);
  const element = h(`.message.${item.kind}`, { role: "group", "aria-label": item.kind }, text, pictures(item));
  element.shows = [item];
  return element;
}

/** Codex's own blocks come in runs, which fold into one line. So does a history that began before the capture. */
function inputViews(turn) {
  const isElsewhere = (item) => (item.kind === "call" ? !turn.uses?.has(item) : turn.thread.owners.has(item));
  const listed = newIn(turn).filter((item) => !isElsewhere(item));
  const earlier = listed.slice(0, -60);
  const runs = [];
  for (const item of listed.slice(-60)) {
    if (item.kind === "context" && runs.at(-1)?.[0].kind === "context") runs.at(-1).push(item);
    else runs.push([item]);
  }
  const group = (run, label, name) => {
    const element = strip({ kind: "context", tokens: sum(run, "tokens") }, label, name, () => h(".nested", null, run.map((item) => itemView(item, turn))));
    element.holds = run.flatMap((item) => (turn.uses?.has(item) ? partsOf(turn.uses.get(item)) : item));
    return element;
  };
  return [
    earlier.length && group(earlier, "history", counted(earlier.length, "earlier item")),
    runs.map((run) => (run[1] ? group(run, "context", `${run.length} blocks of instructions and tools`) : itemView(run[0], turn))),
  ];
}

const notice = (kind, title, text) => h(`p.notice.${kind}`, null, h("strong", null, title), text && ` ${text}`);

function requestNotices(turn) {
  const { miss } = turn;
  const title = miss && `Cache miss, ${miss.cause === "unknown" ? "cause unknown" : miss.cause}:`;
  return [
    miss && notice(markOf(turn) ?? "plain", title, `${miss.detail}. ${counted(miss.lost, "token")} lost.`),
    turn.compacted && miss?.cause !== "compaction" && notice("compaction", "Compaction:", "a summary replaced the history."),
    turn.moved && miss?.cause !== "account move" && notice("move", "Account move:", `now on ${turn.account ?? "the client's own login"}.`),
    !miss && !turn.compacted && turn.place > 0 && dropsItems(turn) && notice("plain", "History changed", `from item ${turn.keep + 1} on.`),
    !turn.place && turn.adds.some((item) => item.kind === "earlier") && notice("plain", "Left out:", "what was said before --since."),
    takenOverIn(turn) && notice("plain", "Taken over:", `~${whole(takenOverIn(turn))} tokens of ${takenOverName(turn)} did not come from the cache.`),
    turn.edited && notice("plain", "Edited", "by you or an addon."),
    turn.resent && notice("plain", "Sent again", "from mitmproxy. Codex did not see this answer."),
    turn.partial && notice("plain", "Incomplete:", "the start of this history is not known."),
    (turn.findings ?? []).map((finding) => notice("fault", "Lint:", finding)),
  ];
}

/** A plugin that rewrites the history says so in every turn. The chat tells it once. */
const isRepeated = (turn, verdict) =>
  verdict.action === "rewrite" && turn.before?.verdicts?.some(({ plugin, reason }) => plugin === verdict.plugin && reason === verdict.reason);

function verdictNotices(turn, isWanted) {
  const verbs = { deny: "denied", rewrite: "rewrote", skip: "skipped", error: "failed on" };
  return (turn.verdicts ?? []).filter(isWanted).map(({ plugin, action, phase, reason, enforced }) => {
    const title = `${plugin} ${verbs[action]} the ${phase.replace("_", " ")}${enforced ? "" : " (observed only)"}${reason ? ":" : "."}`;
    return notice(enforced && (action === "deny" || action === "error") ? "fault" : "plain", title, reason);
  });
}

function replyViews(turn) {
  return [
    turn.reply.map((item) => itemView(item, turn)),
    turn.unfinished && itemView({ kind: "assistant", text: turn.unfinished }),
    verdictNotices(turn, ({ phase }) => phase !== "request"),
    turn.withheld > 0 && notice("plain", "Withheld:", `${counted(turn.withheld, "item")} of this answer never reached Codex.`),
    turn.outcome && notice(turn.error ? "fault" : "plain", `This turn was ${turn.outcome}.`.replace("was failed", "failed"), turn.error),
  ];
}

function turnView(turn) {
  const growth = growthOf(turn);
  const figures = h(
    "a.figures",
    { href: `${turn.link}/changed`, title: "Tokens in, and their growth. Click for what changed, and what the model saw." },
    h("span.number", null, turnName(turn)),
    h("span", null, turn.input ? brief(turn.input) : "–"),
    h(growth >= 2000 ? "span.large" : "span", null, growth && signed(growth)),
  );
  const body = [
    requestNotices(turn),
    inputViews(turn),
    verdictNotices(turn, (verdict) => verdict.phase === "request" && !isRepeated(turn, verdict)),
    replyViews(turn),
    (turn.starts ?? []).map((thread) => h("p.notice.plain", null, `A ${thread.kind || "thread"} starts here: `, h("a", { href: thread.link }, threadName(thread)))),
  ];
  const element = h(hasFailed(turn) ? "article.turn.failing" : "article.turn", { id: turn.link.slice(1), tabindex: -1, "aria-label": turnName(turn) }, h(".said", null, body), figures);
  element.turn = turn;
  return element;
}

/** A stretch of the thread around one turn, which grows at either end. */
function chat(thread, place = 0) {
  let from = place < STRETCH ? 0 : place - 10;
  let to = from;
  const list = h(".turns");
  const earlier = h("button.extend", { onclick: showEarlier }, "Earlier turns");
  const later = h("button.extend", { onclick: showLater }, "Later turns");

  function showEarlier() {
    const first = list.firstChild;
    const top = first.getBoundingClientRect().top;
    list.prepend(...thread.turns.slice(Math.max(0, from - STRETCH), from).map(turnView));
    from = Math.max(0, from - STRETCH);
    earlier.hidden = !from;
    scrollBy(0, first.getBoundingClientRect().top - top);
  }

  function showLater() {
    list.append(...thread.turns.slice(to, (to += 2 * STRETCH)).map(turnView));
    later.hidden = to >= thread.turns.length;
  }

  earlier.hidden = !from;
  showLater();
  new IntersectionObserver((seen) => seen.at(-1).isIntersecting && showLater(), { rootMargin: "800px" }).observe(later);
  return h("section.chat", { "aria-label": "Conversation" }, earlier, list, later);
}

/** Unfolds whatever hides an item or an action in `root`, and returns its element. */
function reveal(root, item) {
  const strips = [...root.querySelectorAll(".strip, .message")];
  const group = strips.find((each) => each.holds?.includes(item) && !each.open);
  if (group) return group.unfold(), reveal(group, item);
  const found = strips.find((each) => each.shows.includes(item));
  found?.unfold?.();
  return found;
}
