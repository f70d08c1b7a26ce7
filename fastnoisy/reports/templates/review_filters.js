// Which samples are listed: a queue, the filters and a place in the queue. The address keeps them across a reload.

const NO_FILTERS = { kind: "", given: "", suggested: "", least: "", most: "" };

class Filters {
  constructor(form) {
    this.form = form;
    this.queue = null;
    this.cursor = 0;
  }

  tab(queue) {
    return [...byId("queues").children].find((tab) => tab.dataset.queue === queue);
  }

  /** Go to the start of a queue, with only the given filters. */
  open({ queue, cursor = 0, ...values }) {
    this.queue = queue;
    this.cursor = Number(cursor) || 0;
    const wanted = { ...NO_FILTERS, state: this.tab(queue).dataset.state, ...values };
    for (const field of this.form.elements) {
      if (field.name in wanted) field.value = wanted[field.name];
    }
  }

  /** Return whether the address names a queue. */
  openFromAddress() {
    const values = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    if (this.tab(values.queue)) this.open(values);
    return this.queue !== null;
  }

  /** Show the queue as the current one, and return the request for its page. */
  view() {
    const values = Object.fromEntries(new FormData(this.form));
    const { queue, cursor } = this;
    history.replaceState(null, "", `#${new URLSearchParams({ queue, cursor, ...values })}`);
    for (const tab of byId("queues").children) tab.ariaCurrent = String(tab.dataset.queue === queue);
    byId("queue-note").textContent = this.tab(queue).dataset.note;
    for (const name of ["given", "suggested"]) {
      const isKnown = !values[name] || CLASSES.includes(values[name]);
      this.form.elements[name].setCustomValidity(isKnown ? "" : "There is no such class.");
    }
    const least = Number(values.least || 0) / 100;
    const most = Number(values.most || 100) / 100;
    return { ...values, queue, cursor, least, most, size: Number(values.size) };
  }
}
