// The store of report.html. It answers as the review server does, from the samples in this file and from localStorage.
//
// Each step has a key of its own, which is written once. So no tab can overwrite what another has decided.

class BrowserStore {
  constructor(embedded) {
    this.embedded = embedded;
    this.items = new Map(embedded.items.map((item) => [item.id, item]));
    this.paths = new Set(embedded.items.map((item) => item.path));
    this.applied = new Set(embedded.applied_times);
    this.prefix = `fastnoisy/${embedded.dataset}/`;
    this.unstored = new Map(); // the steps that a full or disabled localStorage has refused
    this.hasUnsaved = false;
    addEventListener("beforeunload", (event) => {
      if (this.hasUnsaved) event.preventDefault();
    });
  }

  /** Return [key, step] pairs, the oldest first. */
  steps() {
    const steps = [...this.unstored];
    for (const [key, text] of Object.entries(storageOrNothing())) {
      if (key.startsWith(this.prefix)) steps.push([key, JSON.parse(text)]);
    }
    return steps.sort(([, first], [, second]) => first.time - second.time);
  }

  /** Return each path's last decision, unless it was withdrawn or has been in a label version. */
  pending() {
    const pending = new Map();
    for (const [, { time, decisions }] of this.steps()) {
      for (const decision of decisions) {
        if (decision.action && !this.applied.has(time)) pending.set(decision.path, { ...decision, time });
        else pending.delete(decision.path);
      }
    }
    return pending;
  }

  queue(name, pending) {
    if (name !== "decided") return this.embedded.queues[name].ids.map((id) => this.items.get(id));
    // A later audit may have left a decided sample out of this file. Save writes it, so it must be seen.
    const absent = [...pending.values()].filter(({ path }) => !this.paths.has(path)).map(itemOfDecision);
    const decided = [...this.items.values(), ...absent].filter(({ path }) => pending.has(path));
    return decided.sort((first, second) => pending.get(second.path).time - pending.get(first.path).time);
  }

  list(view) {
    const pending = this.pending();
    const queue = withDecisions(this.queue(view.queue, pending), pending);
    const places = [...queue.keys()].filter((place) => fitsView(queue[place], view));
    const offset = places.filter((place) => place < view.cursor).length;
    const whole = this.embedded.queues[view.queue];
    return {
      items: places.slice(offset, offset + view.size).map((place) => queue[place]),
      total: places.length,
      offset,
      previous: offset ? places[Math.max(0, offset - view.size)] : null,
      next: places[offset + view.size] ?? null,
      left_out: whole ? whole.length - whole.ids.length : 0,
    };
  }

  status(items) {
    const pending = this.pending();
    const { queues, reviewed, samples, expected_errors } = this.embedded;
    const newlyDecided = (candidates) => candidates.filter((item) => !item.settled && pending.has(item.path));
    const counts = { decided: pending.size };
    for (const [name, { size, counts_open }] of Object.entries(queues)) {
      counts[name] = size - (counts_open ? newlyDecided(this.queue(name)).length : 0);
    }
    const mended = newlyDecided([...this.items.values()]).reduce((sum, item) => sum + item.error, 0);
    const again = [...this.items.values()].filter(({ settled, path }) => settled && settled !== "verified" && pending.has(path));
    const added = [...pending.values()].filter(({ action }) => action === "new_class");
    return {
      items: withDecisions(items, pending),
      counts,
      reviewed: reviewed + pending.size - again.length,
      noise_left: Math.max(0, expected_errors - mended) / Math.max(samples, 1),
      new_classes: [...new Set(added.map(({ label }) => label))],
      can_undo: this.lastUndoable() !== undefined,
      audit: AUDIT,
      warning: this.hasUnsaved ? "This browser cannot store the decisions. Save them before you leave the page." : "",
    };
  }

  decide(changes) {
    const pending = this.pending();
    const fresh = changes.filter(({ item }) => pending.get(item.path)?.time === item.decision?.time);
    if (fresh.length) {
      const time = Math.max(Date.now(), (this.steps().at(-1)?.[1].time ?? 0) + 1);
      const decisions = fresh.map(({ item, action, label }) => ({ path: item.path, image_id: item.image_id, given: item.given, action, label }));
      const key = `${this.prefix}${time}-${Math.random()}`;
      try {
        localStorage.setItem(key, JSON.stringify({ time, decisions }));
      } catch {
        this.unstored.set(key, { time, decisions });
        this.hasUnsaved = true;
      }
    }
    return { conflicts: changes.length - fresh.length };
  }

  lastUndoable() {
    const last = this.steps().at(-1);
    return last && !this.applied.has(last[1].time) ? last : undefined;
  }

  undo() {
    const last = this.lastUndoable();
    if (!last) return { paths: [] };
    const [key, step] = last;
    if (!this.unstored.delete(key)) localStorage.removeItem(key);
    return { paths: step.decisions.map(({ path }) => path) };
  }

  neighbours(item) {
    const neighbours = (this.embedded.neighbours[item.id] ?? []).map((id) => this.items.get(id));
    return { items: withDecisions(neighbours, this.pending()) };
  }

  image(item) {
    return this.embedded.images[item.id];
  }

  /** Download the pending decisions, and return their number. */
  save() {
    const decisions = [...this.pending().values()];
    if (!decisions.length) return 0;
    // The image and the time let `fastnoisy relabel` tell another data set's decisions, and outdated ones.
    const rows = decisions.map(({ path, action, label, image_id, time }) => [path, action, label, image_id, `t${time}`]);
    const lines = rows.map((row) => `${row.map(csvCell).join(",")}\n`);
    const file = new Blob(["\ufeffpath,action,label,image_id,decided\n", ...lines], { type: "text/csv" });
    element("a", { href: URL.createObjectURL(file), download: "decisions.csv" }).click();
    this.hasUnsaved = false;
    return decisions.length;
  }
}

function storageOrNothing() {
  try {
    return localStorage ?? {};
  } catch {
    return {};
  }
}

function withDecisions(items, pending) {
  return items.map((item) => ({ ...item, decision: pending.get(item.path) ?? null }));
}

function itemOfDecision({ path, image_id, given }) {
  return { id: path, path, image_id, given, label: given, suggested: null, error: 0, kinds: [], settled: "", split: "" };
}

function fitsView(item, view) {
  const state = item.decision ? "decided" : item.settled ? "settled" : "open";
  return (
    (view.state === "any" || view.state === state) &&
    (!view.kind || item.kinds.includes(view.kind)) &&
    (!view.given || view.given === item.given) &&
    (!view.suggested || view.suggested === item.suggested) &&
    item.error >= view.least &&
    item.error <= view.most
  );
}

/** An apostrophe keeps a spreadsheet from running a cell as a formula. `fastnoisy relabel` takes it off again. */
function csvCell(text) {
  const inert = /^'*\s*[=+\-@\t\r]/.test(text) ? `'${text}` : text;
  return `"${inert.replaceAll('"', '""')}"`;
}
