"""`gingham bench`: how long a step of a model takes, and whether its answer is right.

networks   the models that have names
subjects   a model by name or path, and a batch of any size for it
weights    random weights under which a wrong kernel shows
stopwatch  the timing loops, which the scripts in benchmarks/ use too
timing     the time of a step, on any of Keras's backends
check      a step's results against those of `reference`
profile    time and arithmetic by layer
peers      Keras's other backends, each in a child process
onnx_files an .onnx file as a subject, and ONNX Runtime as its peer
jobs       all of these in order, for one model
report     the results as text, as JSON and as plaidbench's files
"""
