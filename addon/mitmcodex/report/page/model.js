// The data, with its indexes turned into links. report/contents.py writes it, and leaves out whatever is empty.

const data = JSON.parse(document.getElementById("data").textContent);
const { actions, items, texts, turns } = data;
const conversations = data.by.thread;
const threads = new Map(conversations.flatMap((each) => each.threads).map((row) => [row.key, { ...row, turns: [] }]));
const turnsByLink = new Map();

[...threads.values()].forEach((thread, index) => (thread.link = `#thread-${index + 1}`));

turns.forEach((turn) => {
  const [input = 0, cached = 0, output = 0] = turn.usage ?? [];
  Object.assign(turn, { input, cached, output });
  turn.thread = threads.get(turn.thread ?? "");
  turn.place = turn.thread.turns.push(turn) - 1;
  turn.link = `#turn-${turn.file ? `${turn.file + 1}.` : ""}${turn.row}`;
  turn.before = turns[turn.after - 1];
  turn.keep ??= 0;
  turn.failures = [];
  turn.reply = (turn.reply ?? []).map((index) => items[index]);
  turn.fields = (turn.fields ?? []).map((index) => items[index]);
  turn.adds = (turn.adds ?? []).flatMap((run) => (Array.isArray(run) ? items.slice(run[0], run[1] + 1) : items[run]));
  for (const item of [...turn.fields, ...turn.adds, ...turn.reply]) item.turn ??= turn;
  turnsByLink.set(turn.link, turn);
});

const threadsInOrder = [...threads.values()].sort((a, b) => (a.turns[0].at ?? 0) - (b.turns[0].at ?? 0));
const turnsInOrder = threadsInOrder.flatMap((thread) => thread.turns);

for (const item of items) {
  item.text = texts[item.text] ?? "";
  item.call = items[item.call];
}

// A use is a call in the turn that asked for it, with its outputs and its actions. A poll's has the action that it waits for.
for (const thread of threads.values()) {
  const latest = new Map();
  thread.owners = new Map(); // the use that each output belongs to
  for (const turn of thread.turns) {
    const begin = (call) => {
      latest.set(call, { call, turn, outputs: [], actions: [] });
      (turn.uses ??= new Map()).set(call, latest.get(call));
    };
    for (const item of turn.adds) {
      if (item.kind === "call" && !latest.has(item)) begin(item);
      const use = item.call && latest.get(item.call);
      if (use && !use.outputs.includes(item)) use.outputs.push(item), thread.owners.set(item, use);
    }
    turn.reply.filter((item) => item.kind === "call").forEach(begin);
  }
}

actions.forEach((action, index) => {
  const useAt = ([turn, call]) => turns[turn].uses?.get(items[call]);
  action.use = useAt([action.turn, action.call]);
  action.use.actions.push(action);
  action.polls = (action.polls ?? []).map(useAt).filter((poll) => poll && (poll.awaited ??= action) === action);
  action.turn = turns[action.turn];
  action.link = `${action.turn.link}/action=${index}`;
  action.text = texts[action.text];
  action.output = texts[action.output?.[0]];
  action.ending ??= action.status;
  action.changes = (action.changes ?? []).map((change) => ({ ...change, action, diff: texts[change.diff] }));
  if (action.status === "failed") action.turn.failures.push(action);
});

for (const file of data.changed) file.changes = file.changes.map(([action, place]) => actions[action].changes[place]);

for (const thread of threads.values()) {
  thread.origin = originOf(thread);
  if (thread.origin) (thread.origin.starts ??= []).push(thread);
}

/** The parent's turn that started a thread. The parent often begins another before its subagent's first. */
function originOf(thread) {
  const [first] = thread.turns;
  const earlier = threads.get(thread.parent || null)?.turns.filter((turn) => (turn.at ?? 0) <= (first.at ?? 0)) ?? [];
  if (thread.kind === "fork") {
    const copied = new Set(seenIn(first));
    return earlier.findLast((turn) => copied.has(turn.reply.at(-1))) ?? earlier.at(-1);
  }
  const uses = thread.kind === "subagent" ? earlier.flatMap((turn) => [...(turn.uses?.values() ?? [])]) : [];
  const spawns = uses.filter((use) => use.actions.some((action) => action.tool?.endsWith("spawn_agent")));
  const names = [thread.key, thread.name.split("/").at(-1)].map((name) => `"${name}"`);
  const namesIt = (use) => [use.call, ...use.outputs].some((item) => names.some((name) => item.text.includes(name)));
  return (spawns.findLast(namesIt) ?? spawns.at(-1))?.turn ?? earlier.at(-1);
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

const sum = (listed, key) => listed.reduce((total, each) => total + (each[key] ?? 0), 0);
const largestOf = (listed) => listed.reduce((most, item) => ((item.tokens ?? 0) > (most?.tokens ?? 0) ? item : most), null);

/** The tokens that a thread's first turn paid for what it took over, if that is more than for any item of its own. */
function takenOverIn(turn) {
  if (turn.place) return 0;
  const fresh = newIn(turn);
  const answered = fresh.findLastIndex((item) => item.kind === "assistant" || item.kind === "call");
  if (answered < 0 && fresh.length === turn.fields.length + sizeOf(turn)) return 0;
  const own = fresh.slice(answered + 1);
  const paid = turn.input - turn.cached - sum(own, "tokens");
  return paid > (largestOf(own)?.tokens ?? 0) ? paid : 0;
}

const largestIn = (turn) => (takenOverIn(turn) ? null : largestOf(newIn(turn)));
const takenOverName = (turn) => (turn.thread.parent ? "its parent's instructions and history" : "the instructions and the earlier history");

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

const hasFailed = (turn) => turn.failures.length > 0;
const isPrompt = (item) => item.kind === "user";
const growthOf = (turn) => (turn.input && turn.before?.input ? turn.input - turn.before.input : 0);

/** The most notable thing about a turn's request or answer, if there is one. A failed action has a mark of its own. */
function markOf(turn) {
  if (turn.moved) return "move";
  if (turn.compacted) return "compaction";
  if (turn.miss) return "miss";
  if (turn.error || turn.findings) return "fault";
}

const whole = new Intl.NumberFormat("en-US").format;
const brief = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;
const encoded = (text) => encodeURIComponent(text.toWellFormed());
const percent = (share) => `${Math.round(100 * share)}%`;
const signed = (count) => `${count < 0 ? "−" : "+"}${brief(Math.abs(count))}`;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const dollars = (cost) => (cost > 0 && cost < 0.01 ? "<$0.01" : `$${cost.toFixed(2)}`);
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const threadName = (thread) => thread.name || thread.key.slice(-8) || "No thread";
const turnName = (turn) => `#${turn.row}, turn ${turn.number ?? turn.place + 1}`;

function itemName(item) {
  if (item.kind === "output") return item.call?.title ?? "A tool's output";
  return item.title || item.text.slice(0, 120) || "An image";
}
