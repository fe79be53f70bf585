# Adam to find a basin, then L-BFGS to reach its bottom: the usual recipe for physics-informed
# networks. It needs a closure and a full batch. Adam's learning rate is nodes.StepSize.step_size.
_target_: optzero.Optimizer
lr: 1.0
weight_decay: 0.0
chain: [L2Penalty, Switch]
nodes:
  Switch:
    steps: 500
    modules: [[Adam, StepSize], [LBFGS, StrongWolfe]]
  StepSize: {step_size: 0.01}
  LBFGS: {history_size: 100}
