// Search looks at the data and not at the page, so it also finds what is folded or not yet drawn.

const RESULTS_AT_A_TIME = 60;

/** Any white space matches any other. In prose, Markdown's marks for bold and code may stand anywhere. */
function patternFor(query, isProse) {
  const letters = [...((isProse && query.replace(/\*\*|`/g, "")) || query).replace(/\s+/g, " ")];
  const parts = letters.map((letter) => (letter === " " ? "\\s+" : letter.replace(/[\\^$.*+?()[\]{}|]/, "\\$&")));
  return new RegExp(parts.join(isProse ? "(?:\\*\\*|`){0,2}" : ""), "i");
}

/** Yields each place that a result can lead to, with its texts. Actions come first. */
function* searchable() {
  const inActions = new Set();
  for (const action of actions) {
    const { use, turn, link } = action;
    const shared = action === use.actions.at(-1) ? [...use.outputs, use.call] : [];
    shared.forEach((item) => inActions.add(item));
    const failed = action.status === "failed" && action.ending !== "failed" ? " (failed)" : "";
    const own = [`${action.ending}${failed}: ${action.text}`, ...action.changes.map((change) => change.diff), action.output];
    const hasOwnHit = (pattern) => use.actions.some((each) => [each.text, each.output, ...each.changes.map((change) => change.diff)].some((text) => text && pattern.test(text)));
    yield { turn, link, label: actionName(action).slice(0, 60), texts: own, shared, hasOwnHit };
  }
  for (const [index, item] of items.entries()) {
    if (!item.turn || inActions.has(item)) continue;
    const turn = item.turn.thread.owners.get(item)?.turn ?? item.turn;
    const label = item.kind === "output" ? itemName(item) : item.kind;
    const isProse = item.kind === "assistant" || item.kind === "reasoning";
    yield { turn, link: `${turn.link}/item=${index}`, label, texts: [item.text, item.title], isProse };
  }
  for (const turn of turns) {
    const verdicts = (turn.verdicts ?? []).map(({ plugin, reason }) => `${plugin}: ${reason}`);
    yield { turn, link: `${turn.link}/`, label: "notice", texts: [turn.error, turn.unfinished, turn.miss?.cause, ...verdicts, ...(turn.findings ?? [])] };
  }
}

function* hitsOf(query) {
  const patterns = [patternFor(query, false), patternFor(query, true)];
  for (const place of searchable()) {
    const pattern = patterns[place.isProse ? 1 : 0];
    const isHit = (text) => text && pattern.test(text);
    const shared = place.shared?.find((item) => isHit(item.text));
    const text = place.texts.find(isHit) ?? (shared && !place.hasOwnHit(pattern) && shared.text);
    if (text) yield { ...place, match: pattern.exec(text) };
  }
}

function search(query) {
  const results = byId("results");
  results.hidden = !query;
  if (!query) return;
  const found = [...hitsOf(query)];
  const line = ({ turn, link, label, match, isProse }) => {
    const end = match.index + match[0].length;
    const part = (from, to) => match.input.slice(Math.max(0, from), to).replace(/\*\*/g, isProse ? "" : "**");
    const around = [part(match.index - 30, match.index), h("mark", null, part(match.index, end)), part(end, end + 140)];
    const href = `${link}/find=${encoded(query)}`;
    const onclick = (event) => event.ctrlKey || event.metaKey || (event.preventDefault(), go(href));
    return h("a", { href, onclick }, h("span.name", null, around), h("span.faint.name", null, `${turnName(turn)} · ${label} · ${threadName(turn.thread)}`));
  };
  const linesFrom = (start) => {
    const end = start + RESULTS_AT_A_TIME;
    const onclick = ({ target }) => {
      const lines = linesFrom(end);
      target.after(...lines);
      lines[0].focus();
      target.remove();
    };
    return [...found.slice(start, end).map(line), ...(found.length > end ? [h("button", { onclick }, `${whole(found.length - end)} more`)] : [])];
  };
  results.replaceChildren(h("p.faint", { role: "status" }, counted(found.length, "result")), ...linesFrom(0));
}

/** Marks the first match in an element, which may span several of its nodes, and returns the first mark. */
function highlight(element, query) {
  for (const mark of main.querySelectorAll("mark")) mark.replaceWith(...mark.childNodes);
  const find = () => patternFor(query, false).exec(element.textContent) ?? patternFor(query, true).exec(element.textContent);
  let match;
  for (let more; !(match = find()) && (more = element.querySelector(".more:not([open])")); ) more.unfold();
  if (!match) return;
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const ranges = [];
  for (let offset = 0; walker.nextNode(); offset += walker.currentNode.length) {
    const node = walker.currentNode;
    const [from, to] = [Math.max(0, match.index - offset), Math.min(node.length, match.index + match[0].length - offset)];
    if (from >= to) continue;
    ranges.push(new Range());
    ranges.at(-1).setStart(node, from);
    ranges.at(-1).setEnd(node, to);
  }
  ranges.forEach((range) => range.surroundContents(h("mark")));
  const first = element.querySelector("mark");
  for (let fold = first.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  return first;
}
