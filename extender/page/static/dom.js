// Whatever comes from the cluster goes in as text, never as markup.
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

// Keeps every element that has not changed, and with it the focus and a screen reader's place.
export function update(parent, ...children) {
  const wanted = children.filter(Boolean).map((each) => (each instanceof Node ? each : new Text(each)));
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) update(old, ...child.childNodes);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// A page has several, so each says what it turns.
export function makePager(key, things) {
  const button = (text, value) => Object.assign(make("button", "", `${text} ${things}`), { type: "button", value });
  const pager = make("nav", "", button("Previous", -1), make("span"), button("Next", 1));
  pager.dataset.key = key;
  return Object.assign(pager, { ariaLabel: `Pages of ${things}`, hidden: true });
}

export function drawPager(pager, page, pages) {
  const [previous, position, next] = pager.children;
  pager.hidden = pages === 1;
  pager.dataset.page = page;
  // A disabled button would lose the focus.
  previous.ariaDisabled = page === 1;
  next.ariaDisabled = page === pages;
  update(position, `Page ${page} of ${pages}`);
}
