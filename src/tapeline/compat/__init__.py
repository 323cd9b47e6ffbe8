"""torch's profiler interfaces, over tapeline's recorder.

`profiler` stands in for `torch.profiler`, and `autograd` for `torch.autograd.profiler`.
"""
