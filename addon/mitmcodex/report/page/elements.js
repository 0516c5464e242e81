// The only way that anything gets into the page. Strings become text nodes, so captured text is never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** h("a.one.two", {href}, "text") */
function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  return fill(element, attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const byId = (id) => document.getElementById(id);

/** Its body is built when it first opens. */
function folded(selector, summary, body) {
  const element = h(`details${selector}`, null, h("summary", null, summary));
  const build = () => element.children.length > 1 || fill(element, null, [body()]);
  element.addEventListener("toggle", build);
  element.unfold = () => (build(), (element.open = true));
  return element;
}

/** A list that may be very long: the first few, and then a few hundred at a time. */
function paged(listed, draw, count = 200, start = 0) {
  const end = start + count;
  const rest = () => paged(listed, draw, Math.max(count, 200), end);
  return [listed.slice(start, end).map((each, index) => draw(each, start + index)), listed.length > end && folded(".more", `${whole(listed.length - end)} more`, rest)];
}

function difference(text) {
  const marked = (line) => h({ "+": ".added", "-": ".removed", "@": ".faint" }[line[0]] ?? "div", null, line || " ");
  return h("pre.diff", { tabindex: 0 }, paged(text.split("\n"), marked, 2000));
}

function meter(share, kind = "") {
  return h(`span.meter${kind}`, null, h("span", { style: { width: `${100 * share}%` } }));
}

/** The little of Markdown that answers need. A link stays text, with its address dimmed. */
function markdown(text) {
  const inline = (line) =>
    line.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|(?<=\])\([^()\s]+\))/).map((piece, index) => {
      if (index % 2 === 0) return piece;
      if (piece[0] === "(") return h("span.faint", null, piece);
      return piece[0] === "`" ? h("code", null, piece.slice(1, -1)) : h("strong", null, inline(piece.slice(2, -2)));
    });
  const cells = (line, tag) => line.replace(/^\||\|\s*$/g, "").split("|").map((cell) => h(tag, null, inline(cell)));
  const block = (part) => {
    const lines = part.split("\n");
    if (/^#{1,6} /.test(part)) return [h("h4", null, inline(lines[0].replace(/^#+ /, ""))), prose(lines.slice(1).join("\n"))];
    if (/^\|[-:| ]+$/.test(lines[1] ?? "")) {
      const rows = lines.toSpliced(1, 1).map((line, index) => h("tr", null, cells(line, index ? "td" : "th")));
      return h(".scrolls", null, h("table", null, rows));
    }
    const [lead, ...points] = part.split(/(?:^|\n)[-*] /);
    return [lead && h("p", null, inline(lead)), points.length && h("ul", null, points.map((point) => h("li", null, inline(point))))];
  };
  const prose = (part) => part.split(/\n{2,}/).map((each) => each.trim()).filter(Boolean).map(block);
  return text.split(/^ *```[^`\n]*$/m).map((part, index) => (index % 2 ? h("pre", null, part.replace(/^\n|\n$/g, "")) : prose(part)));
}
