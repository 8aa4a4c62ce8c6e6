"""The client of data sets on the Hugging Face Hub. docs/hub.md describes the behaviour.

`huggingface_hub` finds the user's token, and tells the commit and the files of a repository. The
files are then read like any on the web, at that commit.
"""

import asyncio
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote

from jaxdata import lazy
from jaxdata.errors import DataError, MissingFileError
from jaxdata.io.clients import DeniedError, Entries, RemoteFile
from jaxdata.io.disk import digest
from jaxdata.io.web import SECONDS, Answer, WebCall, WebClient

_ROOT = re.compile(r"datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?=/|$)")
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


class HubClient(WebClient):
    """The client of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`.

    Attributes:
        root: The path of the repository's top folder.
        commit: The commit that is read, once the client is pinned.
        configs: What the data set's card says under that name, at that commit.
    """

    lists = is_redirected = True
    known_options: Mapping[str, Any] = {
        "token": (str | bool, "a string or False"),
        "endpoint": (str, "a URL"),
        "timeout": SECONDS,
    }
    configs: Any = None

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self.path = url.partition("://")[2]
        if not (found := _ROOT.match(self.path)):
            raise DataError(f"{self.name} names no data set. Give hf://datasets/OWNER/NAME.")
        self.root, self.repository, self.commit = found[0], found[1], unquote(found[2] or "main")
        usual = lazy.optional("huggingface_hub.constants", "hub").ENDPOINT
        self._endpoint = (self.options.get("endpoint") or usual).rstrip("/")
        self.server = digest(self._endpoint)

    def pin(self, node: Any) -> None:
        def head() -> list[Any]:
            settings = {"revision": self.commit, "timeout": self.timeout}
            found = self._asked(lambda api: api.dataset_info(self.repository, **settings))
            return [found.sha, found.card_data.get("configs") if found.card_data else None]

        ask = functools.partial(node.site.answer, self, ("commit", self.root), head)
        self.commit, self.configs = node.tree.pinned(self.root, ask)
        node.site.below(self, self.root)  # The load's other URLs then need no request.

    def connect(self) -> None:
        _ = self._login

    def url_of(self, path: str) -> str:
        return f"hf://{path}"

    def key_of(self, path: str) -> str:
        return digest(self._endpoint, self.root, path)

    def stat(self, path: str) -> RemoteFile:
        if file := self._files.get(path):
            return file
        raise MissingFileError(f"{self.url_of(path)} cannot be read: nothing is there.")

    def entries(self, prefix: str, *, deep: bool) -> Entries:
        found: Entries = {}
        for path, file in self._files.items():
            if path.startswith(prefix):
                end = -1 if deep else path.find("/", len(prefix))
                found[path if end < 0 else path[:end]] = file if end < 0 else None
        return found

    async def prepare(self, call: WebCall, headers: dict[str, str]) -> str:
        headers.update(self._login)
        name = quote(call.path.removeprefix(self.root))
        return f"{self._endpoint}/datasets/{self.repository}/resolve/{self.commit}{name}"

    def refusal(self, answer: Answer, path: str, method: str = "GET") -> DataError:
        name, has_token = f"hf://datasets/{self.repository}", "authorization" in self._login
        code, said = (answer.headers.get(f"X-Error-{part}", "") for part in ("Code", "Message"))
        if code == "GatedRepo":
            whose = "with the account of your token" if has_token else f"and then {_LOG_IN}"
            return DeniedError(
                f"{name} is gated, and you have no access yet. Accept its terms at "
                f"{self._endpoint}/datasets/{self.repository} {whose}."
            )
        if code == "RevisionNotFound":
            return MissingFileError(
                f"{name} has no revision {self.commit!r}. Give a branch, a tag or a commit of it."
            )
        if answer.status == 401 and has_token:
            return DeniedError(f"{name}: the Hub refuses your token. Make a new one; {_LOG_IN}.")
        if answer.status == 401:
            return DeniedError(
                f"{name} is private or does not exist, and without a token the Hub does not say "
                f"which. Check the name; if the data set is private, {_LOG_IN}."
            )
        if code == "RepoNotFound":
            return MissingFileError(
                f"{name} does not exist for the account of your token. Check the name, or use the "
                "token of an account that may read it."
            )
        if answer.status == 403 and said:
            return DeniedError(f"{name} cannot be read. The Hub says: {said[:300]}")
        return super().refusal(answer, path, method)

    def put(self, path: str, content: bytes) -> NoReturn:
        raise DataError(
            f"{self.name} cannot be written. Write to a folder, and upload that with `hf upload`."
        )

    create = put

    @functools.cached_property
    def _login(self) -> dict[str, str]:
        utils = lazy.optional("huggingface_hub.utils", "hub")
        return utils.build_hf_headers(token=self.options.get("token"), library_name="jaxdata")

    @functools.cached_property
    def _files(self) -> dict[str, RemoteFile]:
        """Every file by its path. Its version is its blob's, so other files' commits keep it.

        The data set's description lists files too, but the Hub may cut that list short.
        """
        settings = {"revision": self.commit, "recursive": True, "repo_type": "dataset"}
        listed = self._asked(lambda api: list(api.list_repo_tree(self.repository, **settings)))
        return {
            f"{self.root}/{x.path}": RemoteFile(
                # The checksum is starred out for those who have no access.
                x.size,
                digest(x.blob_id),
                sha256=x.lfs.sha256.strip("*") if x.lfs else "",
            )
            for x in listed
            if hasattr(x, "blob_id")
        }

    def _asked(self, question: Callable[[Any], Any]) -> Any:
        """Asks the Hub's API, under the same policy for retries as every other request."""
        hub, errors = (lazy.optional(f"huggingface_hub.{x}", "hub") for x in ("hf_api", "errors"))
        api = hub.HfApi(self._endpoint, self.options.get("token"), library_name="jaxdata")

        async def attempt() -> Any:
            try:
                return await asyncio.to_thread(question, api)
            except errors.HfHubHTTPError as error:
                answer = Answer(error.response.status_code, error.response.headers, b"")
                raise self.refusal(answer, self.root) from None
            except errors.OfflineModeIsEnabled:
                raise self.unreachable(self.root, "HF_HUB_OFFLINE is set") from None
            except errors.HFValidationError as error:
                raise DataError(f"{self.name} names no data set: {error}") from None
            except Exception as error:
                # The library has used three HTTP clients in turn, each with errors of its own.
                if not (hasattr(type(error), "request") or isinstance(error, OSError)):
                    raise
                raise self.unreachable(self.root, type(error).__name__) from None

        return self.call(attempt)
