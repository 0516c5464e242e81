// One turn in a panel: what changed since the turn before, and all that the model saw.

const TABS = { changed: "What changed", saw: "What the model saw" };

/** Every item as one folded line, after a sign or else its number. */
function itemLines(listed, sign) {
  return paged(listed, (item, index) => {
    const body = () => [verbatim(item.text || (item.images ? "" : "Nothing readable.")), pictures(item)];
    const name = item.kind === "reasoning" && !item.text ? "sealed" : itemName(item);
    return h(".line", null, h("span.sign", null, sign ?? String(index + 1)), strip(item, item.kind, name, body));
  });
}

function changes(turn) {
  const { before, broke } = turn;
  if (!before) return [h("p", null, "No earlier turn is known, so everything is new."), itemLines([...turn.fields, ...turn.adds], "+")];
  const old = dropsItems(turn) ? seenIn(before).slice(turn.keep) : [];
  const edits = (side) => (turn.changes ?? []).map((change) => change[side] - 1 - turn.keep);
  const had = new Set([...old, ...edits("after").map((place) => turn.adds[place])]);
  const has = new Set([...turn.adds, ...edits("before").map((place) => old[place])]);
  const [removed, added] = [old.filter((item) => !has.has(item)), turn.adds.filter((item) => !had.has(item))];
  const place = typeof broke === "number" ? `item ${broke} of ${sizeOf(before)}` : `the field ${broke}`;
  const since = h("a", { href: `${before.link}/changed` }, turnName(before), before.thread !== turn.thread && ` of ${threadName(before.thread)}`);
  const readsAlike = (change) => change.kind === "changed" && old[change.before - 1 - turn.keep]?.text === turn.adds[change.after - 1 - turn.keep]?.text;
  const { true: minor = [], false: major = [] } = Object.groupBy(turn.changes ?? [], readsAlike);
  const changed = ({ title, detail }) => [h("h3", null, `Changed: ${title}`), difference(detail)];
  return [
    h("p", null, "Since ", since, broke ? `, the start of the request broke at ${place}.` : `, ${counted(turn.keep, "item")} stayed as they were.`),
    major.map(changed),
    added.length && [h("h3", null, `Added: ${counted(added.length, "item")}`), itemLines(added, "+")],
    removed.length && [h("h3", null, `Removed: ${counted(removed.length, "item")}`), itemLines(removed, "−")],
    minor.length && folded(".more", `${counted(minor.length, "item")} changed, but not in the text`, () => minor.map(changed)),
  ];
}

function inspect(turn, tab) {
  const fact = (name, value) => value && h("div", null, h("dt", null, name), h("dd", null, value));
  const step = (by, text, label) => {
    const other = turn.thread.turns[turn.place + by];
    return other && h("a.button", { href: `${other.link}/${tab}`, "aria-label": label, title: label }, text);
  };
  const dialog = byId("inspector");
  const tabs = Object.entries(TABS).map(([key, name]) => h("a", { href: `${turn.link}/${key}`, "aria-current": key === tab }, name));
  const facts = [
    fact("In", turn.usage && whole(turn.input)),
    fact("Cached", turn.usage && whole(turn.cached)),
    fact("Out", turn.usage && whole(turn.output)),
    fact("Tier", turn.tier),
    fact("At API prices", turn.cost && `$${turn.cost.toFixed(4)}`),
    fact("Model", turn.model),
    fact("Account", turn.tried?.join(" → ") ?? turn.account),
    fact("Started", turn.at && dates.format(1000 * turn.at)),
    fact("Took", turn.seconds && `${turn.seconds} s`),
    fact("Source", `#${turn.row} of ${data.files[turn.file ?? 0]}`),
  ];
  const title = h("h2", { tabindex: -1 }, h("a", { href: turn.link, title: "This turn's link" }, turnName(turn)));
  const close = h("button", { onclick: () => dialog.close() }, "Close");
  const content = h(
    ".panel",
    null,
    h(".bar", null, title, step(-1, "←", "Previous turn"), step(1, "→", "Next turn"), close),
    h("dl.details", null, facts),
    requestNotices(turn),
    verdictNotices(turn, ({ phase }) => phase === "request"),
    h(".switcher", null, tabs),
    tab === "saw" ? [itemLines(turn.fields, ""), itemLines(seenIn(turn))] : changes(turn),
    h("h3", null, "The answer"),
    h(".said", null, replyViews(turn)),
  );
  dialog.replaceChildren(content);
  if (!dialog.open) dialog.showModal();
  title.focus();
}
