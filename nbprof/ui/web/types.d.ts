// Names for the type comments in the scripts. Only the checker reads this file.

type Store = import("./store.js").Store;
type TreeNode = import("./nodes.js").TreeNode;

/** A chart tab, as tabs.js describes it. */
interface Tab {
  kind: string;
  label: string;
  followsPart?: boolean;
  figure?(store: Store, style: CSSStyleDeclaration): any;
  element?(store: Store): Node;
  inRange?(trace: any, ends: [number, number]): any;
  isOffered?(store: Store): boolean;
  onClick?(store: Store, point: any): unknown;
  onRange?(store: Store, ends: [number, number]): unknown;
  onReset?(store: Store): unknown;
}
