// The dialog with an enlarged photo, and its nearest neighbours beside it.

class Viewer {
  constructor(dialog) {
    this.dialog = dialog;
    this.shown = null;
  }

  get isOpen() {
    return this.dialog.open;
  }

  close() {
    this.dialog.close();
  }

  async show(item) {
    if (!item) return this.close();
    const isSame = this.isOpen && this.shown === item.id;
    if (isSame) return paintCard(byId("enlarged").firstChild, item);
    this.shown = item.id;
    byId("enlarged").replaceChildren(makeCard(item, true));
    byId("neighbours").replaceChildren();
    if (!this.isOpen) {
      this.dialog.showModal();
      document.activeElement.blur(); // the dialog gives its first button the focus, and Space would press it
    }
    const { items } = await store.neighbours(item);
    byId("neighbours").replaceChildren(...items.map((neighbour) => makeCard(neighbour)));
    if (!items.length) byId("neighbours").append(element("p", { className: "note" }, "None are at hand."));
  }
}
