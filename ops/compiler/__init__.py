"""Passes from graph to graph, which run before a graph is replayed or becomes a kernel.

A pass keeps the numbers of the slots, so its result may have slots that nothing uses. It assumes
that no input has failed.
"""
