"""A decode step as a CUDA graph, which one call launches."""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor


def replayed(step: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
    """`step` must give the same when it is called twice. None if there is no graph that gives that too."""
    expected = step()  # which also compiles it
    if not expected.is_cuda:
        return None
    graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        # A wait for the device, as in a mixture of experts, is found here: it would spoil a capture.
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                stream.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            chosen = step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        logging.getLogger("sealrun").info("Decoding goes without a CUDA graph: %s", error)
        return None

    def replay() -> Tensor:
        graph.replay()
        return chosen

    return replay if torch.equal(replay(), expected) else None
