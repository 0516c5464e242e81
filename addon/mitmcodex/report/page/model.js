// The data, with its indexes turned into links. report/contents.py writes it, and leaves out whatever is empty.

const data = JSON.parse(document.getElementById("data").textContent);
const { items, texts, turns } = data;
const conversations = data.by.thread;
const threads = new Map(conversations.flatMap((each) => each.threads).map((row) => [row.key, { ...row, turns: [] }]));
const turnsByLink = new Map();

[...threads.values()].forEach((thread, index) => (thread.link = `#thread-${index + 1}`));

turns.forEach((turn) => {
  const [input = 0, cached = 0, output = 0, reasoning = 0] = turn.usage ?? [];
  Object.assign(turn, { input, cached, output, reasoning });
  turn.thread = threads.get(turn.thread ?? "");
  turn.place = turn.thread.turns.push(turn) - 1;
  turn.link = `#turn-${turn.file ? `${turn.file + 1}.` : ""}${turn.row}`;
  turn.before = turns[turn.after - 1];
  turn.keep ??= 0;
  turn.reply = (turn.reply ?? []).map((index) => items[index]);
  turn.fields = (turn.fields ?? []).map((index) => items[index]);
  turn.adds = (turn.adds ?? []).flatMap((run) => (Array.isArray(run) ? items.slice(run[0], run[1] + 1) : items[run]));
  for (const item of [...turn.fields, ...turn.adds, ...turn.reply]) item.turn ??= turn;
  turnsByLink.set(turn.link, turn);
});

for (const thread of threads.values()) {
  const origin = thread.parent && threads.get(thread.parent)?.turns.findLast((turn) => turn.at < thread.turns[0].at);
  if (origin) (origin.starts ??= []).push(thread);
}

for (const item of items) {
  item.text = texts[item.text] ?? "";
  item.command = texts[item.command];
  item.patch = texts[item.patch];
  item.call = items[item.call];
  if (item.call) item.call.output ??= item;
}

/** Every item of a turn's request, gathered from the turns that it extends. */
function seenIn(turn) {
  const pieces = [];
  for (let wanted = Infinity; turn && wanted; turn = turn.before) {
    if (turn.keep < wanted) pieces.push(turn.adds.slice(0, wanted - turn.keep));
    wanted = Math.min(wanted, turn.keep);
  }
  return pieces.reverse().flat();
}

const sizeOf = (turn) => turn.keep + turn.adds.length;
const dropsItems = (turn) => turn.before && turn.keep < sizeOf(turn.before);

/** What a turn brings to its thread: not the last answer, and not what it inherits or sends again. */
function newIn(turn) {
  const known = new Set([...(dropsItems(turn) ? seenIn(turn.before) : []), ...(turn.before?.reply ?? [])]);
  const inherits = turn.place === 0 && turn.thread.parent;
  const fields = turn.fields.filter((field) => !turn.before?.fields.includes(field));
  return [...fields, ...turn.adds].filter((item) => item.kind !== "earlier" && !known.has(item) && !(inherits && item.turn !== turn));
}

function largestIn(turn) {
  return newIn(turn).reduce((most, item) => ((item.tokens ?? 0) > (most?.tokens ?? 0) ? item : most), null);
}

/** What the user typed in a thread, each with the input of all the turns until the next. */
function promptsIn(thread) {
  const prompts = [];
  for (const turn of thread.turns) {
    const item = turn.adds.some(isPrompt) && newIn(turn).findLast(isPrompt);
    if (item) prompts.push({ item, turn, turns: 0, input: 0 });
    const last = prompts.at(-1);
    if (last) Object.assign(last, { turns: last.turns + 1, input: last.input + turn.input });
  }
  return prompts;
}

const isPrompt = (item) => item.kind === "user";
const growthOf = (turn) => (turn.input && turn.before?.input ? turn.input - turn.before.input : 0);

/** The most notable thing about a turn, if there is one. */
function markOf(turn) {
  if (turn.moved) return "move";
  if (turn.compacted) return "compaction";
  if (turn.miss) return "miss";
  if (turn.error || turn.findings) return "fault";
}

const whole = new Intl.NumberFormat("en-US").format;
const brief = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;
const percent = (share) => `${Math.round(100 * share)}%`;
const signed = (count) => `${count < 0 ? "−" : "+"}${brief(Math.abs(count))}`;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const dollars = (cost) => (cost > 0 && cost < 0.01 ? "<$0.01" : `$${cost.toFixed(2)}`);
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const threadName = (thread) => thread.name || thread.key.slice(-8) || "No thread";
const turnName = (turn) => `Turn ${turn.number ?? turn.place + 1}`;

function itemName(item) {
  if (item.kind === "output") return item.call?.title ?? "A tool's output";
  return item.title || item.text.slice(0, 120) || "An image";
}
