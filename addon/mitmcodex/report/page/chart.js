// The context and the cache, turn by turn. All bars of a colour are one path, so 3,000 turns cost little more than 30.

const MOST_DIVIDERS = 40; // more would hide the bars
const MOST_BARS = 100; // of many threads, which have no shape in common and would run together
const MARKS = { move: "Account move", compaction: "Compaction", miss: "Cache miss", fault: "Error or lint finding" };

function chart(listed, { small = false } = {}) {
  const slots = Math.max(listed.length, 12);
  const top = roundedUp(listed.reduce((most, turn) => Math.max(most, turn.input), 1));
  const starts = listed.flatMap((turn, x) => (x && turn.thread !== listed[x - 1].thread ? `M${x} 0V${top}` : []));
  const perBar = starts.length > MOST_DIVIDERS ? Math.ceil(slots / MOST_BARS) : 1;
  const gap = slots / perBar > 200 ? 0 : 0.09 * perBar;
  const paid = (index) => listed[index].input - listed[index].cached;
  const costliestIn = (from, to) => {
    let best = from;
    for (let index = from; index <= Math.min(to, listed.length - 1); index++) if (paid(index) > paid(best)) best = index;
    return best;
  };
  const groups = [...Map.groupBy(listed, (_, index) => Math.floor(index / perBar)).values()];
  const left = (index) => `${(100 * index) / slots}%`;
  const bars = (kind, from, to) => {
    const bar = (group, x) => {
      const [low, high] = [from, to].map((level) => Math.round(group.reduce((total, turn) => total + level(turn), 0) / group.length));
      return high > low ? `M${x + gap} ${top - low}h${perBar - 2 * gap}V${top - high}H${x + gap}z` : "";
    };
    return svg("path", { class: kind, d: groups.map((group, place) => bar(group, place * perBar)).join("") });
  };
  const lostUpTo = (turn) => turn.cached + (turn.miss?.lost ?? 0);
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${slots} ${top}`, preserveAspectRatio: "none", "aria-hidden": true, class: gap ? null : "dense" },
    svg("path", { class: "rule", d: `M0 0H${slots}M0 ${top / 2}H${slots}` }),
    bars("cached", () => 0, (turn) => turn.cached),
    bars("fresh", lostUpTo, (turn) => turn.input),
    bars("lost", (turn) => turn.cached, lostUpTo),
    starts.length <= MOST_DIVIDERS && svg("path", { class: "divider", d: starts.join("") }),
  );
  const flagsOf = (kindOf) => {
    const marks = new Map(); // at most one for each stretch of a few pixels
    listed.forEach((turn, index) => kindOf(turn) && marks.set(Math.floor((MOST_BARS * index) / slots), index));
    const flag = (index) => h(`i.mark.${kindOf(listed[index])}`, { style: { left: left(index + 0.5) }, "data-index": index });
    return [...marks.values()].map(flag);
  };
  const flags = [flagsOf(markOf), flagsOf((turn) => hasFailed(turn) && "failed")];
  const cursor = h(".cursor", { hidden: true, style: { width: left(1) } });
  const tip = h(".tip", { hidden: true });
  let chosen = 0;

  function choose(index, withTip = true) {
    chosen = Math.max(0, Math.min(listed.length - 1, index));
    const lines = describe(listed[chosen]);
    cursor.hidden = false;
    cursor.style.left = left(chosen);
    tip.hidden = !withTip;
    tip.replaceChildren(h("strong", null, lines[0]), ...lines.slice(1).map((line) => h("div", null, line)));
    tip.classList.toggle("flipped", chosen > slots / 2);
    tip.style.setProperty("--at", left(chosen > slots / 2 ? slots - chosen : chosen + 1));
    fill(plot, { "aria-valuenow": chosen + 1, "aria-valuetext": lines.join(". ") }, []);
  }

  /** Where bars are thinner than a pointer, it snaps to the one near it that paid most. */
  function under(event) {
    if (event.target.dataset.index) return Number(event.target.dataset.index);
    const box = plot.getBoundingClientRect();
    const at = (x) => Math.max(0, Math.min(listed.length - 1, Math.floor(((x - box.left) / box.width) * slots)));
    const first = at(event.clientX) - (at(event.clientX) % perBar);
    if (perBar > 1) return costliestIn(first, first + perBar - 1);
    const reach = box.width / slots < 5 ? 4 : 0;
    const [here, near] = [at(event.clientX), costliestIn(at(event.clientX - reach), at(event.clientX + reach))];
    return paid(near) > paid(here) ? near : here;
  }

  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -slots, End: slots }[event.key];
    if (step) choose(chosen + step);
    else if (event.key === "Enter") go(`${listed[chosen].link}/cause`);
    else return;
    event.preventDefault();
  }

  const plot = h(
    ".plot",
    {
      role: "slider",
      tabindex: 0,
      "aria-label": "Context and cache, turn by turn",
      "aria-valuemin": 1,
      "aria-valuemax": listed.length,
      "aria-valuenow": 1,
      onkeydown,
      onpointermove: (event) => choose(under(event)),
      onpointerleave: () => (tip.hidden = true),
      onfocus: () => choose(chosen),
      onblur: () => (tip.hidden = true),
      onclick: (event) => go(event.target.matches(".failed") ? listed[under(event)].failures[0].link : `${listed[under(event)].link}/cause`),
    },
    [drawing, cursor, flags, tip],
  );
  const used = new Set(listed.map(markOf));
  const key = (selector, text) => h("span", null, h(selector), text);
  const legend = [
    key("i.swatch.cached", "Cached"),
    key("i.swatch.fresh", "New"),
    listed.some((turn) => turn.miss) && key("i.swatch.lost", "Lost to a miss"),
    Object.entries(MARKS).map(([mark, name]) => used.has(mark) && key(`i.mark.${mark}`, name)),
    listed.some(hasFailed) && key("i.mark.failed", "Failed action"),
    perBar > 1 && h("span", null, `${counted(starts.length + 1, "thread")}. Each bar is the mean of ${perBar} turns.`),
  ];
  const axis = h(".axis", { "aria-hidden": true }, [top, top / 2, 0].map((value) => h("span", null, brief(value))));
  const figure = h(small ? "figure.chart.small" : "figure.chart", null, axis, plot, h("figcaption", null, legend));
  figure.show = (turn) => choose(listed.indexOf(turn), false);
  return figure;
}

function roundedUp(value) {
  const step = 10 ** Math.floor(Math.log10(value)) / 5;
  return Math.ceil(value / step) * step;
}

function describe(turn) {
  const largest = largestIn(turn);
  return [
    `${turnName(turn)} · ${threadName(turn.thread)}`,
    turn.usage ? `${whole(turn.input)} in, ${whole(turn.cached)} cached, ${whole(turn.output)} out` : "No tokens were counted",
    turn.miss && `Lost ${whole(turn.miss.lost)}: ${turn.miss.cause}`,
    turn.error,
    ...turn.failures.slice(0, 2).map((action) => `${action.ending}: ${action.text.slice(0, 120)}`),
    takenOverIn(turn) && `~${brief(takenOverIn(turn))} from ${takenOverName(turn)}`,
    largest && `${tokensOf(largest)} from ${itemName(largest)}`,
  ].filter(Boolean);
}
