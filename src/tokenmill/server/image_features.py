"""The `features` in which a rendered prompt carries its images. Unlike vLLM's, they hold files, not tensors."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.threads import stop_if_abandoned
from tokenmill.images import urls
from tokenmill.images.processors import Picture
from tokenmill.server.conversation import allowed_processor_options
from tokenmill.server.fields import BOUNDED, Body
from tokenmill.server.service import Service
from tokenmill.web.encoding import LongString
from tokenmill.web.wire import Json

_AS_RENDERED = "Pass the features that /v1/chat/completions/render returned"
_FEW_KINDS = Field(max_length=8)


class Placeholder(Body):
    offset: int
    length: int
    is_embed: Annotated[list[bool], Field(fail_fast=True)] | None = None  # if other tokens lie among the image's

    def extent(self) -> tuple[int, int, list[bool] | None]:
        return self.offset, self.length, None if all(self.is_embed or ()) else self.is_embed


class Features(Body):
    """Each dict has a list for each kind of media. The hashes are only reported back."""

    mm_hashes: Annotated[dict[str, Annotated[list[str], BOUNDED]], _FEW_KINDS] = {}
    mm_placeholders: Annotated[dict[str, Annotated[list[Placeholder], BOUNDED]], _FEW_KINDS]
    kwargs_data: Annotated[dict[str, Annotated[list[str | None], BOUNDED]], _FEW_KINDS] = {}
    mm_processor_kwargs: dict[str, Any] = {}

    def read(self, service: Service, token_ids: list[int]) -> list[Picture]:
        """Return the images, once it is known that the prompt has their tokens where the placeholders say."""
        for kind, items in (*self.mm_placeholders.items(), *self.kwargs_data.items()):
            if items and kind != "image":
                raise InvalidRequestError(f"features may hold only images, not {kind[:40]!r}.", "features")
        given = self.mm_placeholders.get("image", [])
        texts = self.kwargs_data.get("image", [])
        if len(texts) != len(given) or None in texts:
            message = f"features needs one item of kwargs_data for each placeholder. {_AS_RENDERED}, with their data."
            raise InvalidRequestError(message, "features")
        options = allowed_processor_options(service, self.mm_processor_kwargs)
        try:
            files = read_files(service, [f"data:;base64,{text}" for text in texts])
            pictures = service.frontend.pictures.read({"image": files}, options)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"features: {error} {_AS_RENDERED}.", "features") from error
        if not pictures:
            return []
        for index, (placeholder, found) in enumerate(zip(given, _find(service, token_ids, pictures), strict=True)):
            if placeholder.extent() != found.extent():
                message = (
                    f"token_ids has the tokens of image {index + 1} at offset {found.offset}, with length "
                    f"{found.length}, but mm_placeholders says otherwise. Make the two agree."
                )
                raise InvalidRequestError(message, "features")
        return pictures


def read_files(service: Service, sources: list[Any]) -> list[bytes]:
    """Fetch what the URLs stand for. All of it must fit into one request."""
    service.frontend.pictures.check_count(len(sources))
    limit = int(service.args.max_body_bytes)
    files = []
    num_bytes = 0
    for index, source in enumerate(sources):
        stop_if_abandoned()
        try:
            files.append(urls.read_url(str(source), service.frontend.config.images.limits))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"Image {index + 1} cannot be used: {error}", "messages") from error.__cause__
        num_bytes += len(files[-1]) * 4 // 3
        if num_bytes > limit:
            message = f"The images take over {limit} bytes in base64. Compress them, or raise --max-body-bytes."
            raise InvalidRequestError(message, "messages")
    return files


def write_features(
    service: Service, token_ids: list[int], pictures: list[Picture], files: list[bytes], options: Json
) -> Json:
    return {
        "mm_hashes": {"image": [picture.image.digest.hex() for picture in pictures]},
        "mm_placeholders": {"image": [each.model_dump() for each in _find(service, token_ids, pictures)]},
        "kwargs_data": {"image": [LongString.in_base64(file) for file in files]},
        "mm_processor_kwargs": options,
    }


def _find(service: Service, token_ids: list[int], pictures: list[Picture]) -> list[Placeholder]:
    """Return, for each image, the stretch from its first token to its last."""
    feature_id = service.frontend.pictures.processor.feature_id
    is_feature = np.array(token_ids) == feature_id
    positions = np.flatnonzero(is_feature)
    ends = np.cumsum([picture.image.num_tokens for picture in pictures])
    if len(positions) != ends[-1]:
        message = (
            f"The images fill {ends[-1]} tokens, but token_ids has the image token {feature_id} {len(positions)} "
            "times. Expand the prompt with the model's processor, and with the same options as the server's."
        )
        raise InvalidRequestError(message, "token_ids")
    placeholders = []
    for own in np.split(positions, ends[:-1]):
        stretch = is_feature[own[0] : own[-1] + 1]
        is_embed = None if stretch.all() else stretch.tolist()
        placeholders.append(Placeholder(offset=int(own[0]), length=len(stretch), is_embed=is_embed))
    return placeholders
