"""Reads the bytes that an image's URL stands for. By default, that is only its own data or a public address."""

import asyncio
import base64
import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.images import ImageLimits
from tokenmill.core.version import VERSION

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"tokenmill/{VERSION}"}
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")  # the rest of IPv6 includes several ways to spell IPv4


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_url(url: str, limits: ImageLimits) -> bytes:
    if is_data_url(url):
        return _read_data(url, limits)
    scheme = url[:16].partition(":")[0].lower()
    if scheme == "file":
        return _read_file(url, limits)
    if scheme not in ("http", "https"):
        raise InvalidRequestError("its URL must start with data:, https:, http: or file:.")
    with ThreadPoolExecutor(1) as thread:  # the caller's own may be running an event loop, as a notebook's does
        return thread.submit(asyncio.run, _fetch(url, limits)).result()


def check_size(num_bytes: int, limits: ImageLimits) -> None:
    if num_bytes > limits.max_bytes:
        raise InvalidRequestError(f"it has over {limits.max_bytes:,} bytes. Compress it, or raise max_image_bytes.")


def is_public(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:  # such as 2130706433, which the system would read as 127.0.0.1
        return False
    if isinstance(parsed, ipaddress.IPv6Address) and (parsed not in _GLOBAL_UNICAST or parsed.sixtofour):
        return False
    return parsed.is_global and not parsed.is_multicast


def _read_data(url: str, limits: ImageLimits) -> bytes:
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError("a data URL must look like data:image/png;base64,iVBOR...")
    check_size(len(text) * 3 // 4 - 2, limits)
    try:  # clients wrap lines, leave the padding out, or use the alphabet of URLs
        return base64.b64decode(text + "==", altchars="-_")
    except ValueError:
        raise InvalidRequestError("its data is not valid base64. Encode it again.") from None


def _read_file(url: str, limits: ImageLimits) -> bytes:
    if limits.local_folder is None:
        raise InvalidRequestError("local files are not allowed. Start with allowed_local_media_path, or send the data.")
    try:
        parts = urlsplit(url)
        path = Path(unquote(parts.path if parts.netloc == "localhost" else parts.netloc + parts.path)).resolve()
        # One answer for all, so that nobody learns which files exist elsewhere.
        if not path.is_relative_to(limits.local_folder) or not path.is_file():
            raise FileNotFoundError
        with path.open("rb") as file:
            data = file.read(limits.max_bytes + 1)
    except (OSError, ValueError, RuntimeError):
        raise InvalidRequestError("there is no such readable file under allowed_local_media_path.") from None
    check_size(len(data), limits)
    return data


async def _fetch(url: str, limits: ImageLimits) -> bytes:
    import aiohttp  # few offline runs need it

    try:
        async with asyncio.timeout(limits.fetch_timeout_s):
            for _ in range(limits.max_redirects + 1):
                answer = await _get(url, limits)
                if isinstance(answer, bytes):
                    return answer
                url = answer
    except InvalidRequestError:
        raise
    except TimeoutError:
        fix = "Send the data, or raise VLLM_IMAGE_FETCH_TIMEOUT"
        raise InvalidRequestError(f"it was not fetched within {limits.fetch_timeout_s:g} s. {fix}.") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise InvalidRequestError(f"it could not be fetched ({type(error).__name__}). Check its URL.") from error
    raise InvalidRequestError(f"its URL redirects more than {limits.max_redirects} times. Give the final one.")


async def _get(url: str, limits: ImageLimits) -> bytes | str:
    """Return the body, or the URL that the answer points to."""
    import aiohttp
    from yarl import URL

    target = URL(url)
    is_listed = (target.host or "").lower().rstrip(".") in limits.domains
    if limits.domains and not is_listed:
        raise InvalidRequestError("its host is not among allowed_media_domains. Use one that is, or send the data.")
    refused = []

    def new_socket(address_info: Any) -> socket.socket:
        """This sees the very address that is then connected to, whatever a name resolves to at other times."""
        family, kind, protocol, _, address = address_info
        if not is_listed and not is_public(address[0]):
            refused.append(address)
            raise PermissionError
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(socket_factory=new_socket, resolver=aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False) as session:
        try:
            response = await session.get(target, allow_redirects=False)
        except aiohttp.ClientConnectorError:
            if not refused:
                raise
            message = "its host has no public address. Send the data, or name the host in allowed_media_domains."
            raise InvalidRequestError(message) from None
        if response.status in _REDIRECTS and "Location" in response.headers:
            return str(target.join(URL(response.headers["Location"])))
        if response.status != 200:
            raise InvalidRequestError(f"its server answers with the status {response.status}. Check its URL.")
        check_size(response.content_length or 0, limits)
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            check_size(len(body), limits)
        return bytes(body)
