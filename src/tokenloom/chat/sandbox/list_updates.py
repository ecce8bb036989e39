"""Lets a template add to and take from a list in a namespace, as Kimi's does, though no list can change.

`set _ = ns.items.append(x)` and `set x = ns.items.pop(0)` become assignments of a new list to `ns.items`.
"""

from jinja2 import nodes, visitor


class _Assigning(visitor.NodeTransformer):
    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        match node.node:
            case nodes.Call(
                node=nodes.Getattr(node=nodes.Getattr(node=nodes.Name(name=namespace), attr=field), attr=method),
                args=[argument],
                kwargs=[],
                dyn_args=None,
                dyn_kwargs=None,
            ):
                pass
            case _:
                return [node]

        def old() -> nodes.Expr:
            return nodes.Getattr(nodes.Name(namespace, "load"), field, "load")

        def update(new: nodes.Expr) -> nodes.Assign:
            return nodes.Assign(nodes.NSRef(namespace, field), new)

        if method == "append":
            steps = [update(nodes.Add(old(), nodes.List([argument]))), nodes.Assign(node.target, nodes.Const(None))]
        elif method == "pop" and argument == nodes.Const(0):
            rest = nodes.Getitem(old(), nodes.Slice(nodes.Const(1), None, None), "load")
            steps = [nodes.Assign(node.target, nodes.Getitem(old(), argument, "load")), update(rest)]
        else:
            return [node]
        return [step.set_lineno(node.lineno) for step in steps]


def assign_list_updates(tree: nodes.Template) -> None:
    _Assigning().visit(tree)
