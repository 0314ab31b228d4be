"""Reads the arguments about images."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.core import checks
from tokenmill.core.errors import ConfigError
from tokenmill.core.images import ImageLimits
from tokenmill.core.model_files import expand_home
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import read_json_object, read_size

_DEFAULT_MAX_IMAGES = 999
_MAX_REDIRECTS = 5
# Model cards set these beside the options for images.
_VIDEO_OPTIONS = ("fps", "do_sample_frames", "num_frames", "min_frames", "max_frames", "videos_kwargs", "audio_kwargs")


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    limits: ImageLimits
    processor_options: dict[str, Any]
    cache_bytes: int


def read_max_images(args: EngineArgs) -> int:
    given = args.limit_mm_per_prompt
    if isinstance(given, str) and "=" in given:  # the old spelling: image=4,video=0
        pairs = (item.partition("=") for item in given.split(","))
        given = {kind.strip(): int(count) if count.strip().isdecimal() else count for kind, _, count in pairs}
    limit = read_json_object("limit_mm_per_prompt", given).get("image", _DEFAULT_MAX_IMAGES)
    if isinstance(limit, dict):  # its other keys only size vLLM's rehearsal
        limit = limit.get("count", _DEFAULT_MAX_IMAGES)
    return 0 if args.language_model_only else checks.integer("limit_mm_per_prompt", limit, 0, 1 << 30)


def read_image_settings(args: EngineArgs) -> ImageSettings:
    may_redirect = os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "1").strip().lower() not in ("0", "false")
    timeout_s = read_size("VLLM_IMAGE_FETCH_TIMEOUT", os.environ.get("VLLM_IMAGE_FETCH_TIMEOUT") or None) or 10
    domains = args.allowed_media_domains or []
    limits = ImageLimits(
        max_bytes=read_size("max_image_bytes", args.max_image_bytes) or EngineArgs.max_image_bytes,
        max_pixels=read_size("max_image_pixels", args.max_image_pixels) or EngineArgs.max_image_pixels,
        fetch_timeout_s=timeout_s,
        max_redirects=_MAX_REDIRECTS if may_redirect else 0,
        domains=frozenset(
            str(each).lower().strip(" .") for each in ([domains] if isinstance(domains, str) else domains)
        ),
        local_folder=_local_folder(args.allowed_local_media_path),
        background=_background(read_json_object("media_io_kwargs", args.media_io_kwargs)),
    )
    cache_gib = checks.number("mm_processor_cache_gb", args.mm_processor_cache_gb or 0, 0, 1 << 20)
    return ImageSettings(
        limits=limits,
        processor_options=without_video_options(read_json_object("mm_processor_kwargs", args.mm_processor_kwargs)),
        cache_bytes=0 if args.disable_mm_preprocessor_cache else int(cache_gib * (1 << 30)),
    )


def without_video_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """transformers also takes the options for images in a dict of their own."""
    flat = {name: value for name, value in options.items() if name not in _VIDEO_OPTIONS and value is not None}
    if isinstance(flat.get("images_kwargs"), Mapping):
        flat |= flat.pop("images_kwargs")
    return flat


def _local_folder(given: str | None) -> str | None:
    return str(expand_home(os.fspath(given)).resolve()) if given else None


def _background(media_options: dict[str, Any]) -> tuple[int, int, int]:
    options = read_json_object("media_io_kwargs", media_options.get("image"))
    colour = checks.items("rgba_background_color", options.pop("rgba_background_color", [255] * 3), "three numbers")
    if options or len(colour) != 3:
        raise ConfigError("For images, media_io_kwargs takes only rgba_background_color, as three numbers.")
    red, green, blue = (checks.integer("rgba_background_color", each, 0, 255) for each in colour)
    return red, green, blue
