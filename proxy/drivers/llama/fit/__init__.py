"""Fitting a chat model or an embedding model to a machine, and loading it by the plan.

    shape         the sizes of a model's parts, and the memory of a machine
    placement     the bytes that one choice of layers takes on each device
    planner       chooses the context and the layers
    report        a plan in words and as JSON

Those four need no llama.cpp and do no I/O. The others run on the thread that loads the model:

    fitting       plans for this machine, and loads by each plan in turn until one fits
    trials        times what only this machine can tell
    measurements  keeps shapes and timings for the next start
"""
