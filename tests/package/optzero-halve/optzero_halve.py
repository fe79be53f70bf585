from optzero.authoring import Pointwise


class Halve(Pointwise):
    """Halves the update."""

    def apply(self, update, state):
        return update / 2


def cube(tensors):
    return [tensor**3 for tensor in tensors]
