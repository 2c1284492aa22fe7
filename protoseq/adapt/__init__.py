"""Any Gymnasium task as arrays and numbered actions. A maze without wrappers needs none of it.

A policy sees one array: an image [channels, height, width], or a vector. It counts discrete actions
from 0 and pads with EOS, their number; the combinations of a MultiDiscrete or MultiBinary count as
one action each. It gives continuous actions as flat vectors within ±1, and pads with NaN.

An *interface* says in plain values how that is done for one environment. It is measured once, in a
*trial* of random moves when a run begins. Checkpoints hold it, so that a network's inputs and
outputs keep their meaning.
"""
