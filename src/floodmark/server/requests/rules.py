"""The rules in which an API says what a client needs. To declare a rule is to enforce it.

A handler cannot forget a check, because it is never shown what was denied: a rule refuses the whole
request, or takes the denied items out of it, or takes them out of the response. Rules look at
names alone, so a refusal is the same whether or not the thing exists.
"""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.schema import NO_UUID, Response
from floodmark.server.auth.acls import CLUSTER_NAME, Operation, ResourceType
from floodmark.server.requests.api import CloseConnection, Handler, Reply, Rule, guarded
from floodmark.server.requests.call import Call
from floodmark.server.requests.refusals import Refuser

#: Makes the response that refuses all of a request with that error.
Refuse = Callable[[Call, Any, ErrorCode], Response]
#: Given a request and one of its items, the error that refuses the item, or NONE.
Judge = Callable[[Call, Any, Any], ErrorCode]
#: It may give a coroutine, unless it amends a future's response.
Amend = Callable[[Any], Reply]

_ALLOWED = ErrorCode.NONE
#: A longer list is judged in slices, with other clients' requests in between.
_ITEMS_AT_ONCE = 500
_DENIED = {
    ResourceType.TOPIC: ErrorCode.TOPIC_AUTHORIZATION_FAILED,
    ResourceType.GROUP: ErrorCode.GROUP_AUTHORIZATION_FAILED,
    ResourceType.CLUSTER: ErrorCode.CLUSTER_AUTHORIZATION_FAILED,
    ResourceType.TRANSACTIONAL_ID: ErrorCode.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


def refuse_each(call: Call, request: Any, error: ErrorCode) -> Response:
    """Puts the error wherever the response has a place for one."""
    message = None
    if error in _DENIED.values():
        message = "The ACLs do not allow this. The broker's log says which right is missing."
    return Refuser(call.version, error, message).refuse(request)


def refuse_outright(call: Call, request: Any, error: ErrorCode) -> Any:
    """Gives the error for the response as a whole, with no items."""
    return request.RESPONSE(error_code=error)


def verdict(
    call: Call,
    operation: Operation,
    kind: ResourceType = ResourceType.CLUSTER,
    name: str = CLUSTER_NAME,
) -> ErrorCode:
    """NONE if the client has the right, and otherwise the error that refuses it."""
    return _ALLOWED if call.demand(operation, kind, name) else _DENIED[kind]


def on_topic(operation: Operation, field: str = "name") -> Judge:
    """Judges items that give a topic's name in `field`, or else its id."""
    kind = ResourceType.TOPIC

    def judge(call: Call, request: Any, item: Any) -> ErrorCode:
        name = getattr(item, field)
        if not name and (topic_id := getattr(item, "topic_id", NO_UUID)) != NO_UUID:
            name = call.authorizer.topic_name(topic_id)
            if name is None:
                return ErrorCode.UNKNOWN_TOPIC_ID  # A handler that waits might come to know it.
        return verdict(call, operation, kind, name)

    return judge


def on_name(operation: Operation, kind: ResourceType, field: str | None = None) -> Judge:
    """Judges items that give a name in `field`, or that are bare names."""

    def judge(call: Call, request: Any, item: Any) -> ErrorCode:
        return verdict(call, operation, kind, getattr(item, field) if field else item)

    return judge


@dataclass(frozen=True, slots=True)
class Whole(Rule):
    """The request is served or refused as one."""

    judge: Callable[[Call, Any], ErrorCode]
    refuse: Refuse = refuse_each

    def enforce(self, proceed: Handler, call: Call, request: Any) -> Reply:
        if error := self.judge(call, request):
            return self.refuse(call, request, error)
        return proceed(call, request)


#: For what a client must be able to ask before it has any rights.
ANYONE = Whole(lambda call, request: _ALLOWED)


class On(Whole):
    """`operation` on the resource that the request names in `field`."""

    def __init__(
        self, operation: Operation, kind: ResourceType, field: str, refuse: Refuse = refuse_each
    ) -> None:
        super().__init__(
            lambda call, request: verdict(call, operation, kind, getattr(request, field)), refuse
        )


class OnCluster(Whole):
    """Any one of `operations` on the cluster."""

    def __init__(self, *operations: Operation, refuse: Refuse = refuse_each) -> None:
        def judge(call: Call, request: Any) -> ErrorCode:
            return _ALLOWED if any(map(call.may, operations[1:])) else verdict(call, operations[0])

        super().__init__(judge, refuse)


@dataclass(frozen=True, slots=True)
class Each(Rule):
    """Each of the request's `items` is judged alone, and refusals are added to `results`."""

    items: str
    judge: Judge
    results: str
    refuse: Refuse = refuse_each
    #: Answers when no item is left. The handler might take an empty list to mean everything.
    otherwise: Handler = lambda call, request: request.RESPONSE()

    def enforce(self, proceed: Handler, call: Call, request: Any) -> Reply:
        items = getattr(request, self.items) or ()
        if len(items) > _ITEMS_AT_ONCE:
            return self._enforce_in_slices(proceed, call, request, items)
        return self._proceed(proceed, call, request, *self._sort(call, request, items))

    async def _enforce_in_slices(
        self, proceed: Handler, call: Call, request: Any, items: Sequence[Any]
    ) -> Reply:
        allowed: list[Any] = []
        refusals: list[Response] = []
        async for some in _slices(items):
            passed, refused = self._sort(call, request, some)
            allowed += passed
            refusals += refused
        reply = self._proceed(proceed, call, request, allowed, refusals)
        return await reply if isinstance(reply, Coroutine) else reply

    def _sort(
        self, call: Call, request: Any, items: Sequence[Any]
    ) -> tuple[list[Any], list[Response]]:
        """The items that are allowed, and responses that refuse the others."""
        allowed: list[Any] = []
        denied: dict[ErrorCode, list[Any]] = {}
        for item in items:
            if error := self.judge(call, request, item):
                denied.setdefault(error, []).append(item)
            else:
                allowed.append(item)
        return allowed, [self.refuse(call, self._only(request, denied[e]), e) for e in denied]

    def _only(self, request: Any, items: list[Any]) -> Any:
        return dataclasses.replace(request, **{self.items: items})

    def _proceed(
        self,
        proceed: Handler,
        call: Call,
        request: Any,
        allowed: list[Any],
        refusals: list[Response],
    ) -> Reply:
        if not refusals:
            return proceed(call, request)

        def add_refusals(response: Any) -> Any:
            if response is None:
                raise CloseConnection("a request that takes no reply was refused in part")
            if not getattr(response, "error_code", 0):
                results = [r for part in (response, *refusals) for r in getattr(part, self.results)]
                setattr(response, self.results, results)
            return response

        handle = proceed if allowed else self.otherwise
        return amended(handle(call, self._only(request, allowed)), add_refusals)


@dataclass(frozen=True, slots=True)
class Redacted(Rule):
    """The response goes through `redact`. Only for requests that change nothing."""

    redact: Callable[[Call, Any, Any], None]

    def enforce(self, proceed: Handler, call: Call, request: Any) -> Reply:
        def amend(response: Response) -> Response:
            self.redact(call, request, response)
            return response

        return amended(proceed(call, request), amend)


@dataclass(frozen=True, slots=True)
class Listed(Rule):
    """Of the response's `results`, only those are left that the client may describe."""

    results: str
    kind: ResourceType
    field: str

    def enforce(self, proceed: Handler, call: Call, request: Any) -> Reply:
        def visible(results: Sequence[Any]) -> list[Any]:
            return [
                result
                for result in results
                if (name := getattr(result, self.field)) is None
                or call.may(Operation.DESCRIBE, self.kind, name)
            ]

        async def amend_in_slices(response: Any) -> Any:
            slices = _slices(getattr(response, self.results))
            setattr(response, self.results, [r async for some in slices for r in visible(some)])
            return response

        def amend(response: Any) -> Any:
            if len(results := getattr(response, self.results)) > _ITEMS_AT_ONCE:
                return amend_in_slices(response)
            setattr(response, self.results, visible(results))
            return response

        return amended(proceed(call, request), amend)


class When(Rule):
    """Rules that hold only for some requests."""

    def __init__(self, applies: Callable[[Call, Any], object], *rules: Rule) -> None:
        self.applies = applies
        self.rules = rules

    def enforce(self, proceed: Handler, call: Call, request: Any) -> Reply:
        if self.applies(call, request):
            proceed = guarded(proceed, self.rules)
        return proceed(call, request)


class Unless(When):
    """Rules from which `operation` on the cluster exempts."""

    def __init__(self, operation: Operation, *rules: Rule) -> None:
        super().__init__(lambda call, request: not call.may(operation), *rules)


async def _slices(items: Sequence[Any]) -> AsyncIterator[Sequence[Any]]:
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        await asyncio.sleep(0)
        yield items[start : start + _ITEMS_AT_ONCE]


def amended(reply: Reply, amend: Amend) -> Reply:
    """A reply of the same form, whose response has been through `amend`."""
    if reply is None or isinstance(reply, Response):
        return amend(reply)
    if not isinstance(reply, asyncio.Future):
        return _Amended(reply, amend)
    result = asyncio.get_running_loop().create_future()

    def finish(source: asyncio.Future[Any]) -> None:
        if source.cancelled() or result.done():
            result.cancel()
            return
        try:
            result.set_result(amend(source.result()))
        except Exception as error:
            result.set_exception(error)

    reply.add_done_callback(finish)
    return result


class _Amended(Coroutine[Any, Any, Reply]):
    """Unlike an `async def` around it, this ends `work` even if cancelled before it starts."""

    def __init__(self, work: Coroutine[Any, Any, Reply], amend: Amend) -> None:
        self._work = work
        self._amend = amend
        self.__qualname__ = getattr(work, "__qualname__", "")

    def send(self, value: Any = None) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    __next__ = send

    def __await__(self) -> Generator[Any, Any, Reply]:
        return cast(Generator[Any, Any, Reply], self)

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return resume(*arguments)
        except StopIteration as finished:
            reply = amended(finished.value, self._amend)
        if not isinstance(reply, Coroutine):
            raise StopIteration(reply)
        self._work, self._amend = reply, lambda response: response
        return self.send()
