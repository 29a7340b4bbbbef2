"""The options that say what a sandbox may reach: rules, volumes and buckets."""

import os
import re
from argparse import ArgumentParser, Namespace

from ..models.errors import InvalidError
from ..sdk.reach import Bucket, Rules


def add_network_options(parser: ArgumentParser) -> None:
    parser.add_argument("--network", choices=["public", "none"], help="default: public")
    add_rule_options(parser)


def add_rule_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow", action="append", metavar="RULE", help="reach only these: a name, *.name or CIDR, with any :PORT")
    add("--deny", action="append", metavar="RULE", help="never reach these")
    add("--bandwidth", metavar="SIZE", help="limit, each way, in bytes a second, such as 5M; or `unlimited`")


def network_of(options: Namespace) -> Rules | None:
    """`--network` gives the rules to start from."""
    rules = Rules()
    if options.network:
        rules = Rules(allow=["*"] * (options.network == "public"), deny=[], bandwidth=None)
    if options.allow:
        if options.network == "none":
            raise InvalidError("--allow needs a network; leave `none` out.")
        rules["allow"] = [*rules.get("allow", []), *split_lists(options.allow)]
    if options.deny:
        rules["deny"] = split_lists(options.deny)
    if options.bandwidth:
        rules["bandwidth"] = (
            None if options.bandwidth in ("unlimited", "none") else options.bandwidth.removesuffix("/s")
        )
    return rules or None


def add_storage_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-v", "--volume", action="append", default=[], metavar="NAME:PATH[:ro]", help="attach a volume")
    add("--mount", action="append", default=[], metavar="s3://BUCKET[/PREFIX]:PATH[:ro]", help="mount a bucket")
    add_bucket_options(parser)


def add_bucket_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--endpoint", metavar="URL", help="the bucket's server; default: $AWS_ENDPOINT_URL, or AWS")
    add("--region", help="the bucket's; default: $AWS_REGION, or us-east-1")
    add("--anonymous", action="store_true", help="do without $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY")


def volumes_of(options: Namespace) -> dict[str, str] | None:
    hint = "-v takes NAME:PATH or NAME:PATH:ro. For a directory of yours, use --copy or `hutch cp`"
    given = [_attachment(r"[A-Za-z0-9][\w.-]*", text, hint) for text in options.volume]
    return _by_path([(path, name + ":ro" * read_only) for name, path, read_only in given])


def mounts_of(options: Namespace) -> dict[str, Bucket] | None:
    given = [_attachment("s3://.+?", text, "--mount takes s3://BUCKET[/PREFIX]:PATH[:ro]") for text in options.mount]
    return _by_path([(path, bucket_of(url, read_only, options)) for url, path, read_only in given])


def bucket_of(url: str, read_only: bool, options: Namespace) -> Bucket:
    """With the variables that AWS's own tools read."""
    bucket = Bucket(url=url, read_only=read_only)
    if endpoint := options.endpoint or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        bucket["endpoint"] = endpoint
    if region := options.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION"):
        bucket["region"] = region
    if not options.anonymous:
        bucket["access_key"], bucket["secret_key"] = _variable("AWS_ACCESS_KEY_ID"), _variable("AWS_SECRET_ACCESS_KEY")
        bucket["session_token"] = _variable("AWS_SESSION_TOKEN")
        if not bucket["access_key"] or not bucket["secret_key"]:
            advice = "(sudo drops them, unless given -E), or give --anonymous"
            raise InvalidError(f"Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY {advice}.")
    return bucket


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def split_lists(lists: list[str]) -> list[str]:
    return [rule for text in lists for rule in text.split(",") if rule.strip()]


def _attachment(source: str, text: str, hint: str) -> tuple[str, str, bool]:
    if not (found := re.fullmatch(rf"({source}):(/[^:]*)(?::(ro|rw))?", text)):
        raise InvalidError(f"{text!r} is not understood: {hint}.")
    return found[1], found[2], found[3] == "ro"


def _by_path[T](pairs: list[tuple[str, T]]) -> dict[str, T] | None:
    if len(found := dict(pairs)) < len(pairs):
        raise InvalidError("Two things cannot be mounted at one path.")
    return found or None
