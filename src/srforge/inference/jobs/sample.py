"""One sample's files, which a thread reads and writes while the model computes."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from srforge.data import Entry, map_tensors
from srforge.inference.result_file import ResultFile
from srforge.inference.scene import Scene
from srforge.tiling import Pictures, Window

_READ_AHEAD_PIXELS = 1 << 22


class Transfers:
    """Copies to and from a GPU on streams of their own, so that it computes meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_gpu = device, device.type == "cuda"
        if self._is_gpu:
            self._main = torch.cuda.current_stream(device)
            self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def start_thread(self) -> None:
        """A new thread is on GPU 0, and would open it on leaving a stream of any other."""
        if self._is_gpu:
            torch.cuda.set_device(self._device)

    def upload(self, batch: Entry) -> Entry:
        """Blocks the calling thread until the batch is on the device."""
        if not self._is_gpu:
            return batch
        with torch.cuda.stream(self._up):
            batch = batch.to(self._device)
        map_tensors(lambda tensor: tensor.record_stream(self._main), batch)
        return batch

    def download(self, pictures: Pictures) -> Callable[[], Pictures]:
        """A function for any thread, which waits for the pictures and gives them on the CPU."""
        computed = self._main.record_event() if self._is_gpu else None

        def fetch() -> Pictures:
            if computed is None:
                return pictures
            self._down.wait_event(computed)
            with torch.cuda.stream(self._down):
                return {key: picture.cpu() for key, picture in pictures.items()}

        return fetch


class Sample:
    """All that touches its files runs in order on one thread, as GDAL needs.

    The first failure closes the files, which leaves no result, and every later step repeats it.

    Args:
        scene: The inputs.
        files: Closes them, and with them the results.
        result_file: Makes the result for a band.
        on_saved: Is told of the results once they are in place.
    """

    def __init__(
        self,
        scene: Scene,
        files: ExitStack,
        thread: Executor,
        transfers: Transfers,
        result_file: Callable[[tuple[str, ...]], ResultFile],
        on_saved: Callable[[list[Path]], None],
    ) -> None:
        self.scene, self._files, self._thread, self._transfers = scene, files, thread, transfers
        self._result_file, self._on_saved = result_file, on_saved
        grid = scene.grid
        self.pixels = grid.height * grid.width * grid.finest**2 * scene.frames
        self.file_count, self.result_bytes = sum(map(len, scene.images.values())), 0
        self.kind = tuple(
            (key, len(f), f[0].info.shape, f[0].info.dtype) for key, f in scene.images.items()
        )
        self._results: dict[tuple[str, ...], ResultFile] = {}
        self._ahead: dict[Window, Future[Entry]] = {}
        self._unsent: Callable[[], None] | None = None
        self._error: BaseException | None = None

    def read_ahead(self, in_tiles: bool) -> None:
        """Start on the whole image. For tiles a single cell, which decodes a photograph."""
        grid, small = self.scene.grid, not in_tiles and self.pixels <= _READ_AHEAD_PIXELS
        window = Window(0, 0, grid.height, grid.width) if small else Window(0, 0, 1, 1)
        self._ahead[window] = self._reading(window)

    def read(self, window: Window) -> Entry:
        """A batch of one. It goes before the last piece, which is written during the next tile."""
        future = self._ahead.pop(window, None) or self._reading(window)
        self._send()
        return future.result()

    def add(self, window: Window, pictures: Pictures) -> None:
        """Write the `[C, H, W]` pictures of a window."""
        fetch = self._transfers.download(pictures)

        def write() -> None:
            for key, piece in fetch().items():
                if key not in self._results:
                    self._results[key] = self._result_file(key[1:])
                self._results[key].add(window, piece, self._files)

        self._send()
        self._unsent = write
        self.result_bytes += sum(picture.nbytes for picture in pictures.values())

    def close(self, error: BaseException | None = None) -> Future[list[Path]]:
        """Put the results in place, or after an error drop them."""

        def close() -> list[Path]:
            if error:
                raise error
            self._files.close()
            self._on_saved(paths := [file.path for file in self._results.values()])
            return paths

        self._ahead.clear()
        self._send()
        return self._submit(close)

    def _reading(self, window: Window) -> Future[Entry]:
        return self._submit(lambda: self._transfers.upload(self.scene.read(window)))

    def _send(self) -> None:
        if self._unsent:
            self._submit(self._unsent)
        self._unsent = None

    def _submit[T](self, step: Callable[[], T]) -> Future[T]:
        return self._thread.submit(self._attempt, step)

    def _attempt(self, step: Callable[[], Any]) -> Any:
        if self._error:
            raise self._error
        try:
            with self._files:
                result = step()
                self._files = self._files.pop_all()
        except BaseException as error:
            self._error = error
            raise
        return result
