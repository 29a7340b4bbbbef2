"""Signs the S3 requests of a guest's rclone, if they stay within what was mounted."""

import contextlib
import hashlib
import hmac
import re
import ssl
from datetime import UTC, datetime
from ipaddress import ip_address
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from ...models.rules import host_name
from ...wire import Wire
from ..http_relay import Answer, Filter, Headers, HttpRelay, Request, Response
from ..orders import Bucket
from .guest import Guest
from .masking import Mask
from .outside import Outside
from .policy import Refused

_LISTING = {
    "prefix",
    "delimiter",
    "marker",
    "max-keys",
    "encoding-type",
    "list-type",
    "continuation-token",
    "start-after",
}
_PARTS = {"uploads", "uploadId", "partNumber"}
# No others, such as those that would make an object public.
_PASSED_ON = re.compile(
    rb"content-(length|type|md5)|range|if-[a-z-]+|expect|x-amz-meta-[a-z0-9-]+|x-amz-copy-source-range|x-amz-metadata-directive"
)
_COPY_SOURCE = b"x-amz-copy-source"


class BucketRelay(HttpRelay):
    """To the guest each mount is a bucket, named by its id, in which keys are as they are in the real one."""

    def __init__(self, client: Wire, outside: Outside, guest: Guest) -> None:
        super().__init__(client)
        self._outside, self._guest = outside, guest
        self._bucket: Bucket | None = None

    async def inward(self, request: Request) -> None:
        path, _, query = request.target.decode().partition("?")
        id, key = _split(path)
        bucket = self._guest.grant["buckets"].get(id)
        if not bucket or (self._bucket and _origin(self._bucket) != _origin(bucket)):
            raise _error(403, "AccessDenied", "That is not mounted in this sandbox.")
        self._bucket, parameters = bucket, parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
        source = request.headers.get(_COPY_SOURCE).decode("latin-1")
        headers = Headers((n.lower(), v) for n, v in request.headers.items if _PASSED_ON.fullmatch(n.lower()))
        try:
            _check(bucket, request.method, key, parameters)
            if source:
                source_id, source_key = _split(source)
                _check_key(bucket, source_key if source_id == id else "..")
                headers.items.append((_COPY_SOURCE, _quoted(f"/{bucket['bucket']}/{source_key}", "/").encode()))
            if request.headers.get(b"transfer-encoding"):
                raise Refused("its length is not given")
        except Refused as refusal:
            self._guest.refuse(f"{request.method.decode()} s3://{bucket['bucket']}/{key!r:.200}", refusal)
            raise _error(403, "AccessDenied", str(refusal)) from None
        authority, in_path = _origin(bucket)[1], f"/{bucket['bucket']}" * (not _has_own_host(bucket))
        path = _quoted(f"{in_path}/{key}" if key or not in_path else in_path, "/")
        query = "&".join(f"{name}={value}" for name, value in sorted((_quoted(n), _quoted(v)) for n, v in parameters))
        headers.items.insert(0, (b"host", authority.encode()))
        if bucket["access_key"]:
            _sign(bucket, request.method.decode(), path, query, headers)
        request.target, request.headers = (f"{path}?{query}" if query else path).encode(), headers

    async def connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        assert self._bucket
        url = urlsplit("://".join(_origin(self._bucket)))
        host, secure, outside = str(url.hostname), url.scheme == "https", self._outside
        proxied = outside.is_proxied(name := host_name(host), None if name else ip_address(host))
        try:
            direct = outside.connect_in_public if self._bucket["public_only"] else outside.connect_for_owner
            wire = await (outside.tunnel if proxied else direct)(undo, host, url.port or (443 if secure else 80))
            return await outside.secure(wire, host) if secure else wire
        except (OSError, Refused) as error:
            why = error.verify_message if isinstance(error, ssl.SSLCertVerificationError) else str(error) or "timed out"
            self._guest.note("bucket_failed", f"cannot reach {url.netloc}: {why}")
            raise _error(503, "ServiceUnavailable", f"Cannot reach {url.netloc}: {why}") from None

    def outward(self, response: Response) -> Filter | None:
        """A server that refuses a signature may quote the request."""
        assert self._bucket
        keys = self._bucket["access_key"], self._bucket["session_token"]
        return Mask(key.encode() for key in keys if key) if response.status >= 400 else None


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = unquote(path, errors="surrogateescape").removeprefix("/").partition("/")
    return bucket, key


def _check(bucket: Bucket, method: bytes, key: str, parameters: list[tuple[str, str]]) -> None:
    given = dict(parameters)
    if method not in (b"GET", b"HEAD") and bucket["read_only"]:
        raise Refused("the mount is read-only")
    if len(given) < len(parameters) or given.keys() - (_PARTS if key else _LISTING) or (not key and method != b"GET"):
        raise Refused("it is not an operation on files")
    _check_key(bucket, key or given.get("prefix", ""))


def _check_key(bucket: Bucket, key: str) -> None:
    """Some servers take a key for a path."""
    if not key.startswith(bucket["prefix"]) or re.search(r"(^|[/\\])\.\.?([/\\]|$)", unquote(key)):
        raise Refused("it is outside what was mounted")


def _has_own_host(bucket: Bucket) -> bool:
    """AWS wants a bucket's name in the host, where its certificates allow. Others all take it in the path."""
    return bucket["endpoint"].endswith(".amazonaws.com") and "." not in bucket["bucket"]


def _origin(bucket: Bucket) -> tuple[str, str]:
    scheme, _, authority = bucket["endpoint"].partition("://")
    return scheme, f"{bucket['bucket']}.{authority}" if _has_own_host(bucket) else authority


def _quoted(text: str, safe: str = "") -> str:
    return quote(text, safe, errors="surrogateescape")


def _sign(bucket: Bucket, method: str, path: str, query: str, headers: Headers) -> None:
    """Signature Version 4. The body streams, and so is not signed; rclone sends its MD5."""
    now, payload = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ"), "UNSIGNED-PAYLOAD"
    added = {"x-amz-date": now, "x-amz-content-sha256": payload, "x-amz-security-token": bucket["session_token"]}
    headers.items += [(name.encode(), value.encode()) for name, value in added.items() if value]
    names = sorted(
        {name for name, _ in headers.items if name.startswith((b"x-amz-", b"host", b"content-md5", b"content-type"))}
    )
    signed, scope = b";".join(names), [now[:8], bucket["region"], "s3", "aws4_request"]
    lines = [name + b":" + b" ".join(headers.get(name).split()) for name in names]
    request = b"\n".join([f"{method}\n{path}\n{query}".encode(), *lines, b"", signed, payload.encode()])
    key = f"AWS4{bucket['secret_key']}".encode()
    for part in (*scope, f"AWS4-HMAC-SHA256\n{now}\n{'/'.join(scope)}\n{hashlib.sha256(request).hexdigest()}"):
        key = hmac.digest(key, part.encode(), "sha256")
    fields = (
        f"Credential={bucket['access_key']}/{'/'.join(scope)}, SignedHeaders={signed.decode()}, Signature={key.hex()}"
    )
    headers.items.append((b"authorization", f"AWS4-HMAC-SHA256 {fields}".encode()))


def _error(status: int, code: str, message: str) -> Answer:
    text = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    return Answer(status, text, {"Content-Type": "application/xml"})
