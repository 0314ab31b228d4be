"""The images that requests bring: checked, processed once, and known to the engine while anything here holds them."""

import functools
import hashlib
import json
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import PIL.Image

from tokenmill.admission.introductions import Introductions
from tokenmill.admission.truncation import check_length
from tokenmill.core import checks
from tokenmill.core.config import EngineInfo
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.images import ForgetImage
from tokenmill.core.log import logger
from tokenmill.core.messages import Command
from tokenmill.core.threads import stop_if_abandoned
from tokenmill.images import decoding, urls
from tokenmill.images.processors import Picture, Processor, blank_picture, load_processor
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.settings.images import without_video_options

_PARAM = "multi_modal_data"
_NUM_LOCKS = 256
_NUM_THREADS = 4


class Pictures:
    """Any thread may call any method, but calls of `introduce` must not overlap."""

    def __init__(self, config: FrontendConfig, info: EngineInfo) -> None:
        self._config = config
        self._settings = config.images
        self._info = info
        self.has_tower = info.capacity.vision is not None
        self._introductions: Introductions[Picture] = Introductions(ForgetImage)
        self._recent: OrderedDict[bytes, Picture] = OrderedDict()  # by a hash of the source and the options
        self._recent_bytes = 0
        self._load_lock = threading.Lock()
        self._recent_lock = threading.Lock()
        self._key_locks = [threading.Lock() for _ in range(_NUM_LOCKS)]  # a burst of requests processes an image once
        self.num_queries = 0
        self.num_hits = 0

    @property
    def processor(self) -> Processor:
        with self._load_lock:  # transformers cannot be imported by several threads at once
            return self._processor

    @functools.cached_property
    def _processor(self) -> Processor:
        if not self.has_tower:
            cause = "The model has no vision tower that works here. If it should, the log of its start says why."
            if not self._config.engine.max_images:
                cause = "Images are turned off. Start without language_model_only, or raise limit_mm_per_prompt."
            raise InvalidRequestError(f"Only text can be sent. {cause}", _PARAM)
        try:
            return load_processor(self._config.engine, is_float32=self._info.dtype == "float32")
        except ConfigError as error:  # the model still serves text
            raise InvalidRequestError(str(error), "model") from error

    def warm_up(self) -> None:
        """Import and load now what would hold up other requests at the first image."""
        if not self.has_tower:
            return
        try:
            self._process(blank_picture(64), self._options(None))
        except InvalidRequestError as error:
            logger.warning("Images will be refused: %s", error)

    def read(self, multi_modal_data: Any, given_options: Any) -> list[Picture]:
        sources = _list_sources(multi_modal_data)
        if not sources:
            return []
        options = self._options(given_options)
        self.check_count(len(sources))
        pictures = []
        num_tokens = 0
        for index, source in enumerate(sources):
            stop_if_abandoned()
            try:
                pictures.append(source if isinstance(source, Picture) else self._find(source, options))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Image {index + 1} cannot be used: {error}", _PARAM) from error.__cause__
            num_tokens += len(pictures[-1].token_ids)
            check_length(self._info, num_tokens=num_tokens)
        return pictures

    def check_count(self, num_images: int) -> None:
        if num_images > (limit := self._config.engine.max_images):
            message = f"The prompt has {num_images} images. Send at most {limit}, or raise limit_mm_per_prompt."
            raise InvalidRequestError(message, _PARAM)

    def read_ahead(self, prompts: Sequence[Any]) -> Generator[Any, None, None]:
        """Yield the prompts with their images processed. One thread would take about as long as a GPU does."""
        if len(prompts) < 2 or not any(map(_has_images, prompts)) or not self.has_tower:
            yield from prompts
            return
        threads = ThreadPoolExecutor(_NUM_THREADS, "tokenmill-images")
        ahead: deque[Future[Any]] = deque()
        try:
            for index in range(len(prompts)):
                for later in prompts[index + len(ahead) : index + 2 * _NUM_THREADS]:
                    ahead.append(threads.submit(self._with_images_read, later))
                yield ahead.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def introduce(self, pictures: Iterable[Picture]) -> list[Command]:
        """Return what the engine must be told before requests with these pictures."""
        return self._introductions.introduce({picture.image.digest: picture.image for picture in pictures})

    def forget_all(self) -> None:
        with self._recent_lock:
            self._recent.clear()
            self._recent_bytes = 0

    def _with_images_read(self, prompt: Any) -> Any:
        if not _has_images(prompt):
            return prompt
        return {**prompt, _PARAM: {"image": self.read(prompt[_PARAM], prompt.get("mm_processor_kwargs"))}}

    def _options(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise checks.refuse("mm_processor_kwargs", "a dict", given)
        options = self._settings.processor_options | without_video_options(given or {})
        self.processor.check_options(options)
        return options

    def _find(self, source: Any, options: dict[str, Any]) -> Picture:
        contents, decode = self._open(source)
        digest = hashlib.sha256(json.dumps(options, sort_keys=True, default=repr).encode())
        digest.update(contents)
        key = digest.digest()
        with self._key_locks[key[0] % _NUM_LOCKS]:
            picture = self._recent.get(key)
            is_hit = picture is not None
            if picture is None:
                picture = self._process(decode(), options)
            self._keep_recent(key, picture, is_hit)
        return picture

    def _open(self, source: Any) -> tuple[bytes, Callable[[], PIL.Image.Image]]:
        """Return bytes that identify a source's contents, and the function that decodes it."""
        limits = self._settings.limits
        if isinstance(source, str) and urls.is_data_url(source):
            return source.encode(errors="replace"), lambda: decoding.decode(urls.read_url(source, limits), limits)
        if isinstance(source, str | bytes):
            data = urls.read_url(source, limits) if isinstance(source, str) else source
            urls.check_size(len(data), limits)
            return data, lambda: decoding.decode(data, limits)
        if hasattr(source, "__array__"):
            source = decoding.from_array(source)
        if not isinstance(source, PIL.Image.Image):
            raise InvalidRequestError(f"it is a {type(source).__name__}. Give a PIL image, an array, bytes or a URL.")
        rgb = decoding.to_rgb(source, limits)
        return repr(rgb.size).encode() + rgb.tobytes(), lambda: rgb

    def _process(self, rgb: PIL.Image.Image, options: dict[str, Any]) -> Picture:
        try:
            picture = self.processor.process(rgb, options)
        except Exception as error:
            raise InvalidRequestError(f"its processor refuses it, or its mm_processor_kwargs ({error}).") from error
        assert self._info.capacity.vision
        if picture.image.num_tokens > (limit := self._info.capacity.vision.max_tokens):
            fix = "Scale it down, or lower max_pixels in mm_processor_kwargs"
            raise InvalidRequestError(f"it makes {picture.image.num_tokens} tokens, and the limit is {limit}. {fix}.")
        return self._introductions.intern(picture.image.digest, picture)

    def _keep_recent(self, key: bytes, picture: Picture, is_hit: bool) -> None:
        with self._recent_lock:
            self.num_queries += 1
            self.num_hits += is_hit
            if self._recent.pop(key, None) is None:
                self._recent_bytes += picture.num_bytes
            self._recent[key] = picture
            while self._recent_bytes > self._settings.cache_bytes:
                self._recent_bytes -= self._recent.popitem(last=False)[1].num_bytes


def _has_images(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and bool(prompt.get(_PARAM))


def _list_sources(multi_modal_data: Any) -> list[Any]:
    if not isinstance(multi_modal_data, Mapping):
        raise checks.refuse(_PARAM, 'a dict such as {"image": picture}', multi_modal_data)
    sources = []
    for kind, given in multi_modal_data.items():
        is_several = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4
        listed = [] if given is None else list(given) if is_several else [given]
        if kind == "image":
            sources = listed
        elif listed:
            message = f"{str(kind)[:40]!r} is not supported: only images are. Send a video's frames as images."
            raise InvalidRequestError(message, _PARAM)
    return sources
