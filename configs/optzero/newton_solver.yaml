# Newton's equations solved by another chain (nodes.NewtonSolver.solver), for trying one optimizer
# inside another on a small, full-batch loss. It needs a closure. newton_cg uses fewer products.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, NewtonSolver, StrongWolfe]
