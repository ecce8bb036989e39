"""Ends a template's loops once they have nothing left to do.

Templates that avoid `break` set a flag instead, and run on through every message. Gemma 4's does so for each message,
which takes time that grows with the square of a chat's length.
"""

from jinja2 import nodes


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Whether a test is `ns.flag` or `not ns.flag`, which a pass of the loop that does nothing cannot change."""
    read = test.node if isinstance(test, nodes.Not) else test
    if not (isinstance(read, nodes.Getattr) and isinstance(read.node, nodes.Name)):
        return False
    targets = [loop.target, *loop.target.find_all(nodes.Name)]
    return read.node.name not in {"loop", *(name.name for name in targets if isinstance(name, nodes.Name))}


def end_idle_loops(tree: nodes.Template) -> nodes.Template:
    for loop in tree.find_all(nodes.For):
        match loop:
            case nodes.For(body=[nodes.If() as check], else_=[], test=None, recursive=False) if _is_flag(
                check.test, loop
            ):
                if not check.body:
                    check.body = [nodes.Break(lineno=check.lineno)]
                elif not check.elif_ and not check.else_:
                    check.else_ = [nodes.Break(lineno=check.lineno)]
    return tree
