// Search looks at the data and not at the page, so it also finds what is folded or not yet drawn.

const MOST_RESULTS = 60;

const patternFor = (query) => new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");

function* searchable() {
  for (const [index, item] of items.entries()) {
    const { turn } = item.output ?? item;
    const text = item.kind === "output" ? item.text : `${item.command ?? item.title ?? ""}\n${item.text}`;
    const label = item.kind === "output" ? itemName(item) : item.kind;
    if (turn) yield { turn, label, text, ending: `/item=${index}` };
  }
  for (const turn of turns) {
    const verdicts = (turn.verdicts ?? []).map(({ plugin, reason }) => `${plugin}: ${reason}`);
    const text = [turn.error, turn.unfinished, turn.miss?.cause, ...verdicts, ...(turn.findings ?? [])].filter(Boolean).join("\n");
    if (text) yield { turn, label: "notice", text, ending: "" };
  }
}

function search(query) {
  const results = byId("results");
  results.hidden = !query;
  if (!query) return;
  const pattern = patternFor(query);
  const found = [];
  for (const hit of searchable()) if ((hit.at = hit.text.search(pattern)) >= 0) found.push(hit);
  const line = ({ turn, label, text, at, ending }) => {
    const end = at + query.length;
    const around = [text.slice(Math.max(0, at - 30), at), h("mark", null, text.slice(at, end)), text.slice(end, end + 140)];
    const where = `${turnName(turn)} · ${label} · ${threadName(turn.thread)}`;
    const onclick = (event) => (event.preventDefault(), go(turn.link + ending));
    return h("a", { href: turn.link + ending, onclick }, h("span.name", null, around), h("span.faint.name", null, where));
  };
  const count = found.length > MOST_RESULTS ? `The first ${MOST_RESULTS} of ${counted(found.length, "result")}` : counted(found.length, "result");
  results.replaceChildren(h("p.faint", { role: "status" }, count), ...found.slice(0, MOST_RESULTS).map(line));
}

/** Marks the first match in an element, and returns the mark. */
function highlight(element, query) {
  const pattern = patternFor(query);
  element.querySelectorAll(".more").forEach((more) => pattern.test(element.textContent) || more.unfold());
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const at = walker.currentNode.data.search(pattern);
    if (at < 0) continue;
    const match = walker.currentNode.splitText(at);
    match.splitText(Math.min(query.length, match.length));
    const mark = h("mark", null, match.data);
    match.replaceWith(mark);
    return mark;
  }
}
