# Your own task: task._target_=my_module.MyTask +task.width=32
_target_: ???
