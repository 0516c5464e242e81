// The totals, the rankings and the thread tree: the figures of `mitmcodex usage`.

const RANKINGS = { "tool output": "Commands", output: "Output", tools: "Tools", instructions: "Instructions" };
const CARRIED = { reasoning: "earlier reasoning", assistant: "earlier answers" };
const NO_COUNTS = "No tokens were counted.";
const GROUPINGS = { thread: "Conversation", project: "Project", account: "Account", model: "Model", day: "Day", week: "Week", month: "Month" };

function costOf(row) {
  if (!row.input && !row.output) return "–";
  if (row.cost == null) return "unknown";
  return dollars(row.cost) + (row.unpriced_models?.length ? " + ?" : "");
}

const hitRateOf = (row) => (row.hit_rate == null ? "–" : percent(row.hit_rate));
const card = (title, ...body) => h("section.card", null, h("h2", null, title), body);

function tiles(row) {
  const tile = (name, value, note) => h(".tile", null, h("dt", null, name), h("dd", null, value), h("dd.faint", null, note));
  const elsewhere = row.quota_elsewhere && h("dd.faint", null, `of which elsewhere: ${row.quota_elsewhere}`);
  const quota = h(".tile.quota", null, h("dt", null, "Quota used"), (row.quota.length ? row.quota : ["not reported"]).map((line) => h("dd", null, line)), elsewhere);
  return h(
    "dl.tiles",
    null,
    tile("Turns", whole(row.turns), counted(threads.size, "thread")),
    tile("Tokens in", brief(row.input), whole(row.input)),
    tile("Cache hits", hitRateOf(row), `${whole(row.cached)} cached`),
    tile("Tokens out", brief(row.output), row.reasoning ? `${whole(row.reasoning)} reasoning` : whole(row.output)),
    tile("At API prices", costOf(row), row.unpriced_models.length ? `no price for ${row.unpriced_models.join(", ")}` : "not your bill"),
    quota,
  );
}

/** Buttons that choose what one panel shows. */
function switcher(choices, draw) {
  const panel = h("div");
  const choose = (chosen) => {
    buttons.forEach((button) => button.setAttribute("aria-pressed", button.value === chosen));
    panel.replaceChildren(draw(chosen));
  };
  const buttons = Object.entries(choices).map(([value, name]) => h("button", { value, onclick: () => choose(value) }, name));
  choose(Object.keys(choices)[0]);
  return [h(".switcher", null, buttons), panel];
}

function ranking(rows, empty) {
  const line = ({ href, name, note, value, share, kind, title }) =>
    h("li", { title }, h(href ? "a" : "span", { href }, h("span.name", null, name), h("span.value", null, value), meter(share, kind), h("span.faint.name", null, note)));
  return rows.length ? h("ol.ranking", null, rows.map(line)) : h("p.faint", null, empty);
}

function costliest({ shares, costs, output, cost: total, costliest: found }) {
  const tokens = { ...shares, output };
  const weights = total ? costs : shares;
  const sum = Object.values(weights).reduce((soFar, weight) => soFar + weight, 0);
  const kinds = () =>
    Object.entries(weights).map(([name, weight]) => ({
      name: CARRIED[name] ?? name,
      value: total ? dollars(weight) : brief(weight),
      share: weight / sum,
      note: `${percent(weight / sum)} · ${brief(tokens[name])} tokens`,
    }));
  const things = (kind) =>
    found.filter((row) => row.kind === kind).map((row, _, [first]) => ({
      href: turns[row.index].link + ({ "tool output": `/name=${encoded(row.largest)}`, output: "" }[kind] ?? "/saw"),
      name: kind === "tool output" ? h("code", null, row.name) : row.name,
      value: row.cost == null ? "no price" : dollars(row.cost),
      share: Math.min(1, row.cost && first.cost ? row.cost / first.cost : row.tokens / first.tokens),
      note: `${row.cost ? `${percent(row.cost / total)} · ` : ""}${row.estimated ? "~" : ""}${brief(row.tokens)} tokens`,
      title: kind === "output" ? `In ${counted(row.turns, "turn")}` : `Up to ${brief(row.size)} tokens, sent ${whole(row.turns)}×`,
    }));
  const choices = { ...Object.fromEntries(Object.entries(RANKINGS).filter(([kind]) => tokens[kind])), all: "By kind" };
  return card("What cost most", switcher(choices, (kind) => ranking(kind === "all" ? kinds() : things(kind), NO_COUNTS)));
}

function misses({ misses: worst, miss_cost: cost, lost, input }) {
  const total = Object.values(lost).reduce((sum, tokens) => sum + tokens, 0);
  const rows = worst.map((miss) => ({
    href: `${turns[miss.index].link}/cause`,
    name: [h("strong", null, miss.cause[0].toUpperCase() + miss.cause.slice(1)), ` ${brief(miss.lost)} tokens`, h("span.faint", null, ` · ${miss.detail}`)],
    value: miss.cost == null ? "no price" : dollars(miss.cost),
    share: Math.min(1, miss.cost && worst[0].cost ? miss.cost / worst[0].cost : miss.lost / worst[0].lost),
    kind: ".lost",
    note: turnName(turns[miss.index]) + (conversations[1] ? ` · ${threadName(turns[miss.index].thread)}` : ""),
  }));
  return card("Worst cache misses", total && h("span.faint.aside", null, `${brief(total)} tokens lost${cost ? `, ${dollars(cost)}` : ""}`), ranking(rows, input ? "None: the cache served nearly all that it could." : NO_COUNTS));
}

function totalsBy(key) {
  const name = (row) => (key === "thread" ? h("a", { href: (threads.get(row.key) ?? threads.get(row.threads[0].key)).link }, threadName(row)) : row.key);
  const cells = (row) => [name(row), whole(row.turns), whole(row.input), hitRateOf(row), whole(row.output), costOf(row), row.quota.join("\n")];
  const heads = [GROUPINGS[key], "Turns", "In", "Cache hits", "Out", "At API prices", "Quota used"];
  const line = (selector, row) => h(selector, null, cells(row).map((cell, place) => h("td", { "data-head": heads[place] }, cell)));
  const apart = (row) => (row.threads ?? []).filter((thread) => thread.key !== row.key).map((thread) => line("tr.apart", thread));
  const rows = data.by[key].map((row) => [line("tr", row), apart(row)]);
  return h(".scrolls", { tabindex: 0 }, h("table.totals", null, h("tr.heads", null, heads.map((text) => h("th", null, text))), rows));
}

function period(listed) {
  const times = listed.map((turn) => 1000 * turn.at).filter(Boolean).sort((a, b) => a - b);
  return times.length ? dates.formatRange(times[0], times.at(-1)) : "";
}

const heading = (title, ...facts) => [h("h1", null, title), h("p.faint.facts", null, facts.flat().filter(Boolean).flatMap((fact, n) => [n && " · ", fact]))];

const damageNotices = () => paged(data.damage, (fault) => notice("fault", "Not all was read:", fault), 3);

function overview() {
  const { overall, files } = data;
  const only = conversations.length === 1 && (threads.get(conversations[0].key) ?? threadsInOrder[0]);
  return [
    heading(only ? threadName(only) : counted(conversations.length, "conversation"), period(turns), files[1] ? counted(files.length, "file") : files[0], data.scrubbed && "scrubbed"),
    damageNotices(),
    review(turnsInOrder),
    tiles(overall),
    card("Context and cache, turn by turn", h("span.faint.aside", null, "Click a bar for its cause"), chart(turnsInOrder)),
    h(".pair", null, costliest(overall), misses(overall)),
    card("Totals", switcher(GROUPINGS, totalsBy)),
    h("p.faint", null, "A thing is paid for in each turn that carries it, and less when cached. ~ marks an estimate. ", data.notes.join(" ")),
    only && [h("h2.break", null, "The conversation"), chat(only)],
  ];
}

function threadView(thread, place) {
  const parent = threads.get(thread.parent);
  const models = [...new Set(thread.turns.map((turn) => turn.model))].join(", ");
  const used = `${brief(thread.input)} in, ${hitRateOf(thread)} cached, ${brief(thread.output)} out`;
  const origin = parent && h("span", null, `${thread.kind} of `, h("a", { href: (thread.origin ?? parent).link }, threadName(parent), thread.origin && ` (${turnName(thread.origin)})`));
  return [
    heading(threadName(thread), origin, period(thread.turns), models, counted(thread.turns.length, "turn"), used, `${costOf(thread)} at API prices`),
    damageNotices(),
    threadReview(thread),
    chart(thread.turns, { small: true }),
    chat(thread, place),
  ];
}

function threadTree() {
  const children = Map.groupBy(threads.values(), (thread) => threads.get(thread.parent));
  const drawn = new Set();
  const branch = (thread) => {
    if (drawn.has(thread)) return null;
    drawn.add(thread);
    const kind = thread.kind && thread.kind !== "main" ? `${thread.kind} · ` : "";
    const facts = h("span.faint", null, `${kind}${counted(thread.turns.length, "turn")} · ${brief(thread.input)}`);
    const below = children.get(thread);
    const failures = thread.turns.flatMap((turn) => turn.failures).length;
    fill(facts, null, [failures && [" · ", h("span.removed", null, `${whole(failures)} failed`)]]);
    return h("li", null, h("a", { href: thread.link }, h("span.name", null, threadName(thread)), facts), below && h("ul", null, below.map(branch)));
  };
  const roots = [...(children.get(undefined) ?? []), ...threads.values()]; // the rest, should parents go in a circle
  return [h("a", { href: "#" }, h("span.name", null, "Overview")), h("h2", null, "Threads"), h("ul", null, roots.map(branch))];
}

/** A thread's prompts in order, or for the overview the costliest of all. */
function outline(thread) {
  const prompts = thread ? promptsIn(thread) : [...threads.values()].flatMap(promptsIn).sort((a, b) => b.input - a.input).slice(0, 7);
  const line = ({ item, turn, turns: count, input }) =>
    h("a", { href: turn.link }, h("span.name", null, itemName(item)), h("span.faint", null, `${counted(count, "turn")} · ${brief(input)}`));
  return prompts[1] ? [h("h2", null, thread ? "Prompts" : "Costliest prompts"), paged(prompts, line)] : [];
}
