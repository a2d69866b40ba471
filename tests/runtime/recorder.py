"""CUDA graphs for a machine without a card: torch's own bookkeeping of steps, around a pool in CPU memory."""

from collections import Counter

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._inductor import cudagraph_trees

from compile_explorer.runtime import backends
from compile_explorer.runtime.compiling import compiled_graph

Manager = cudagraph_trees.CUDAGraphTreeManager


class Recorder:
    """Warms up, records, then replays. When torch would start a new step, all earlier outputs turn to NaN."""

    def __init__(self):
        self.is_capturing = False
        self.steps = 0
        self.refuses = None
        """Called before each piece, with whether it is a backward. A true answer runs it without a graph."""
        self._pool = []
        self._manager = Manager.__new__(Manager)
        self._manager.current_gen = -1
        self._manager.running_forwards_with_pending_backwards = False

    def __reduce__(self):
        return "recorder"  # A trial in this process uses this very one, and not a copy.

    def backend(self, graph, inputs):
        def compiler(**kind):
            def compile_piece(piece, examples):
                code = boxed_nop(piece, examples)
                run = cudagraph_trees.cudagraphify_impl(code, examples, (), original=code, **kind)
                run._boxed_call = True
                return run

            return compile_piece

        return aot_autograd(
            fw_compiler=compiler(is_backward=False, is_inference=False),
            bw_compiler=compiler(is_backward=True, is_inference=False),
            inference_compiler=compiler(is_backward=False, is_inference=True),
            keep_inference_input_mutations=True,
        )(graph, inputs)

    def cudagraphify(self, code, examples, static, *, is_backward, is_inference, original=None, **options):
        original = original or code.__wrapped__
        seen = Counter()

        def run(inputs):
            self._enter_piece()
            if self.refuses and self.refuses(is_backward):
                return code(inputs)
            key = tuple(value for value in inputs if isinstance(value, int))
            seen[key] += 1
            for at, value in enumerate(inputs):
                # A replay reads copies in the pool, except of inputs whose address is fixed.
                if seen[key] > 1 and is_inference and self.copies(at, value, static, options):
                    inputs[at] = torch.empty_strided(value.shape, value.stride(), device=value.device)
                    self._pool.append(inputs[at].copy_(value))
            given = {value.untyped_storage().data_ptr() for value in inputs if type(value) in PLAIN}
            self.is_capturing = seen[key] == 2
            outputs = (code if seen[key] <= 2 else original)(inputs)
            self.is_capturing = False
            plain = (value for value in outputs if type(value) in PLAIN and value.is_floating_point())
            self._pool += [value.data for value in plain if value.untyped_storage().data_ptr() not in given]
            if not is_inference:
                self._manager.running_forwards_with_pending_backwards = not is_backward
            return outputs

        return run

    def copies(self, at, value, static, options):
        is_fixed = at in static or at in options.get("mutated_input_idxs", [at])
        return not is_fixed and type(value) is torch.Tensor and value.dtype == torch.float32

    def _enter_piece(self):
        if self._manager.can_start_new_generation():
            self.steps += 1
            while self._pool:
                self._pool.pop().fill_(torch.nan)
        self._manager.update_generation()


PLAIN = (torch.Tensor, torch.nn.Parameter)


def install(monkeypatch):
    recorder, usual = Recorder(), backends._function
    monkeypatch.setattr(backends, "_why_unavailable", lambda *_: None)
    monkeypatch.setattr(
        backends, "_function", lambda s, name: recorder.backend if name == "cudagraphs" else usual(s, name)
    )
    monkeypatch.setattr(compiled_graph, "RECORDING_DEVICES", ("cpu",))
    monkeypatch.setattr(cudagraph_trees, "cudagraphify_impl", recorder.cudagraphify)
    monkeypatch.setattr(cudagraph_trees, "get_manager", lambda *_, **__: recorder._manager)
    monkeypatch.setattr(cudagraph_trees.MarkStepBox, "mark_step_counter", 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: recorder.is_capturing)
    return recorder
