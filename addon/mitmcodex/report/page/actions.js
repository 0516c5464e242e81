// A call in the chat: one line for each of its actions, with how it ended.

const ACTION_LABELS = { command: "$", patch: "patch", tool: "tool" };
const ENDINGS = { unknown: "Nothing in this capture tells how it ended.", running: "The capture ends before it does." };
const LONGEST_NAME = 200;

const endingTag = (action) => h(`span.tag.${action.status}`, { title: ENDINGS[action.status] }, action.ending);
const partsOf = (use) => [use.call, ...use.outputs, ...use.actions];
const actionName = (action) => (action.kind === "patch" ? action.text.replace(/^apply_patch /, "") : action.text).slice(0, LONGEST_NAME);
const changeName = (change) => `${change.doubt}${change.what}`;

function lineCounts(named) {
  const changes = named.filter((change) => !change.doubt);
  const [added, removed] = [sum(changes, "added"), sum(changes, "removed")];
  return added + removed > 0 && h("span.counts", null, h("span.added", null, `+${whole(added)}`), " ", h("span.removed", null, `−${whole(removed)}`));
}

/** The size of some outputs together, as `strip` takes it. */
const sized = (kind, outputs) => ({ kind, tokens: sum(outputs, "tokens"), measured: outputs.every((item) => item.measured) });

const outputViews = (outputs) => outputs.map((item) => (item.text ? verbatim(item.text) : !item.images && h("p.faint", null, "No output.")));

function useView(use) {
  const { call, outputs, awaited } = use;
  if (use.actions.length) return [use.actions.map(actionView), outputs.map(pictures)];
  const body = () => [awaited && h("p.faint", null, "A poll of ", h("a", { href: awaited.link }, turnName(awaited.turn))), verbatim(call.text), outputViews(outputs)];
  const element = strip(awaited ? { kind: "poll" } : sized("call", outputs), awaited ? "waits for" : "tool", awaited ? actionName(awaited) : call.title, body);
  element.shows = partsOf(use);
  return [element, outputs.map(pictures)];
}

/** The last action of a call has the size of what came back, since a script's output cannot be shared out. */
function actionView(action) {
  const { use, text, output } = action;
  const isLast = action === use.actions.at(-1);
  const polled = action.polls.filter((poll) => !poll.actions.length).flatMap((poll) => poll.outputs);
  const received = [...use.outputs, ...polled];
  const isOwn = !output && use.actions.length === 1;
  const body = () => [
    (text.includes("\n") || text.length > LONGEST_NAME) && verbatim(text),
    action.changes.map((change) => [h(".caption", null, `${change.path}: ${changeName(change)}`), change.diff && difference(change.diff)]),
    isOwn ? outputViews(received) : verbatim(output ?? ""),
    ENDINGS[action.status] && h("p.faint", null, ENDINGS[action.status]),
    !isOwn && received.length && folded(".more", "All that the model got back", () => outputViews(received)),
    folded(".more", "The call as the model wrote it", () => verbatim(use.call.text)),
  ];
  const extra = [lineCounts(action.changes), endingTag(action)];
  const element = strip(sized("call", isLast ? received : polled), ACTION_LABELS[action.kind], actionName(action), body, extra);
  element.shows = isLast ? [action, use.call, ...use.outputs] : [action];
  return element;
}
