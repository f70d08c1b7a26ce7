// The cards of a page: what each says, which one is current, and which are selected.

const SETTLED = { verified: "Verified as", reviewed: "Reviewed as", junk: "Junk", dropped: "Dropped" };
const LEAST_SHOWN_ERROR = 0.01; // below it, a probability would make a sound label look like a suspect

function verdictOf({ decision, settled, label }) {
  if (decision?.action === "accept") return `Kept as ${decision.label}`;
  if (decision?.action === "junk") return "Marked as junk";
  if (decision?.action === "drop") return "To be dropped";
  if (decision) return `Now ${decision.label}`;
  if (settled === "verified" || settled === "reviewed") return `${SETTLED[settled]} ${label}`;
  return SETTLED[settled] ?? "";
}

function describe(item) {
  const line = (className, text) => element("div", { className: `line ${className}`, title: text }, text);
  const named = (role, name) => element("div", { className: "line", title: name }, `${role}: `, element("b", {}, name));
  const lines = [item.given === null ? line("", "No given label") : named("Given", item.given)];
  if (!item.settled) {
    if (item.kinds.includes("junk")) lines.push(named("Suggested", "junk"));
    else if (item.suggested !== null && item.suggested !== item.given) lines.push(named("Suggested", item.suggested));
    if (item.error >= LEAST_SHOWN_ERROR) lines.push(line("", `${percent(item.error)} likely wrong`));
  }
  const otherKinds = item.kinds.filter((kind) => !["wrong_label", "junk", "unlabelled"].includes(kind));
  if (otherKinds.length) lines.push(line("kinds", otherKinds.map((kind) => KINDS[kind]).join(", ")));
  lines.push(line("path", item.split ? `${item.split}: ${item.path}` : item.path));
  lines.push(line("verdict", verdictOf(item)));
  return lines;
}

function makeCard(item, isLarge = false) {
  const source = store.image(item, isLarge);
  const picture = source
    ? element("img", { loading: "lazy", src: source, alt: "", draggable: false })
    : element("div", { className: "no-image" }, "Not in this file");
  const card = element("div", { className: "card" }, picture, element("div", { className: "text" }));
  paintCard(card, item);
  return card;
}

function paintCard(card, item) {
  card.dataset.path = item.path;
  card.dataset.action = item.decision?.action ?? "";
  card.querySelector(".text").replaceChildren(...describe(item));
}

/** Return what the samples under one heading share, or null in a queue without headings. */
function groupOf(item, queue) {
  if (queue === "sure") return JSON.stringify([item.given, item.suggested]);
  return queue === "duplicates" ? item.group : null;
}

function makeHeading(item, queue, first, last) {
  const button = (command, text) => {
    const made = element("button", {}, text);
    Object.assign(made.dataset, { command, first, last });
    return made;
  };
  const suggested = item.kinds.includes("junk") ? "junk" : item.suggested;
  const title = queue === "sure" ? [`Given ${item.given},`, `suggested ${suggested}`] : ["Near-duplicates"];
  const parts = title.map((part) => element("span", { title: part }, part));
  const heading = element("div", { className: "group" }, element("h3", {}, ...parts));
  heading.append(button("group", "Select these"));
  if (queue === "duplicates" && last > first) heading.append(button("keepFirst", "Keep the first, drop the others"));
  return heading;
}

class Grid {
  constructor(container) {
    this.container = container;
    this.items = [];
    this.cards = [];
    this.current = null;
  }

  show(items, queue) {
    this.items = items;
    this.cards = items.map((item, place) => {
      const card = makeCard(item);
      const zoom = element("button", { className: "zoom" }, "Enlarge");
      card.append(element("input", { type: "checkbox", ariaLabel: "Select", tabIndex: -1 }), zoom);
      card.dataset.place = place;
      return card;
    });
    const groups = items.map((item) => groupOf(item, queue));
    this.container.replaceChildren();
    groups.forEach((group, place) => {
      if (group !== null && group !== groups[place - 1]) {
        this.container.append(makeHeading(items[place], queue, place, groups.lastIndexOf(group)));
      }
      this.container.append(this.cards[place]);
    });
    this.select([], false);
    this.moveTo(items.length ? 0 : null, false);
  }

  repaint(items) {
    items.forEach((item, place) => {
      if (JSON.stringify(item) !== JSON.stringify(this.items[place])) paintCard(this.cards[place], item);
    });
    this.items = items;
  }

  /** With null, no card is current. */
  moveTo(place, reveal = true) {
    this.container.querySelector(".current")?.classList.remove("current");
    this.current = place;
    if (place === null) return;
    this.cards[place].classList.add("current");
    if (reveal) this.reveal(place);
  }

  step(columns, rows) {
    if (!this.cards.length) return;
    if (this.current === null) return this.moveTo(this.cards.length - 1);
    const sideways = Math.max(0, Math.min(this.current + columns, this.cards.length - 1));
    this.moveTo(rows ? this.inNextRow(rows) : sideways);
  }

  /** Headings start new rows, so the card above or below is found by its position. */
  inNextRow(direction) {
    const { offsetTop, offsetLeft } = this.cards[this.current];
    const beyond = this.cards.filter((card) => Math.sign(card.offsetTop - offsetTop) === direction);
    if (!beyond.length) return this.current;
    const rowTop = beyond.at(direction > 0 ? 0 : -1).offsetTop;
    return this.cards.indexOf(beyond.findLast((card) => card.offsetTop === rowTop && card.offsetLeft <= offsetLeft));
  }

  /** Go to the next card without a decision. At the end there is none, so that one key too many changes nothing. */
  moveBeyond(place) {
    const next = this.items.findIndex((item, other) => other > place && !item.decision);
    this.moveTo(next < 0 ? null : next);
  }

  selected() {
    return [...this.cards.keys()].filter((place) => this.cards[place].querySelector("input").checked);
  }

  select(places, isSelected) {
    for (const place of places) this.cards[place].querySelector("input").checked = isSelected;
    const selected = this.selected().length;
    byId("select-all").textContent = selected ? `Unselect ${count(selected)}` : "Select all shown";
  }

  /** Select in bulk. While some of the cards are open, the others stay out, so that no earlier work is overwritten. */
  selectOnly(places) {
    const open = places.filter((place) => !this.items[place].decision && !this.items[place].settled);
    this.select(this.selected(), false);
    this.select(open.length ? open : places, true);
  }

  /** Whether the middle of a card's photo can be seen, below the toolbar. */
  isOnScreen(place) {
    const { top, bottom } = this.cards[place].firstChild.getBoundingClientRect();
    const middle = (top + bottom) / 2;
    return middle > byId("tools").getBoundingClientRect().bottom && middle < innerHeight;
  }

  reveal(place) {
    this.cards[place].style.scrollMargin = `${byId("tools").offsetHeight + 40}px 0 20px`;
    this.cards[place].scrollIntoView({ block: "nearest" });
  }
}

function placesFrom(first, last) {
  return Array.from({ length: Math.abs(last - first) + 1 }, (_, offset) => Math.min(first, last) + offset);
}
