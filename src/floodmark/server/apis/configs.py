"""The APIs that describe and change the settings of topics, groups and brokers."""

import itertools
from collections.abc import Callable
from typing import Any

from floodmark.cluster.controller.administration import Administration, check_topic_name
from floodmark.cluster.controller.config_edits import (
    Alteration,
    ResourceType,
    SettingsEdit,
    amending,
    broker_named,
    check_group_id,
    has_no_settings,
    replacing,
)
from floodmark.cluster.view import ClusterView
from floodmark.config import ConfigSource, Description
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages import incremental_alter_configs as incremental
from floodmark.protocol.messages.alter_configs import (
    AlterConfigsRequest,
    AlterConfigsResource,
    AlterConfigsResourceResponse,
    AlterConfigsResponse,
)
from floodmark.protocol.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResource,
    DescribeConfigsResourceResult,
    DescribeConfigsResponse,
    DescribeConfigsResult,
    DescribeConfigsSynonym,
)
from floodmark.protocol.messages.list_config_resources import (
    ConfigResource,
    ListConfigResourcesRequest,
    ListConfigResourcesResponse,
)
from floodmark.server.apis.changes import apply_each, error_of
from floodmark.server.auth import acls
from floodmark.server.auth.acls import Operation
from floodmark.server.network.long_work import LongWork, Steps
from floodmark.server.requests.api import Api, Reply, check_short
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import Each, Judge, OnCluster, verdict

#: Describing one is as much work as so many steps of other requests.
_STEPS_PER_RESOURCE = 16


def _on_resource(operation: Operation) -> Judge:
    """Checks the right on a topic or a group, and for any other resource on the cluster."""
    kinds = {
        ResourceType.TOPIC: acls.ResourceType.TOPIC,
        ResourceType.GROUP: acls.ResourceType.GROUP,
    }

    def judge(call: Call, request: Any, item: Any) -> ErrorCode:
        if kind := kinds.get(item.resource_type):
            return verdict(call, operation, kind, item.resource_name)
        return verdict(call, operation)

    return judge


class DescribeConfigsApi(Api):
    """The settings of a topic, of a group, of this broker, or those stored for all brokers."""

    versions = range(1, 5)
    needs = Each("resources", _on_resource(Operation.DESCRIBE_CONFIGS), "results")

    view: ClusterView
    administration: Administration
    long_work: LongWork

    def handle(self, call: Call, request: DescribeConfigsRequest) -> Reply:
        return self.long_work.reply(self._serve(request))

    def _serve(self, request: DescribeConfigsRequest) -> Steps[Reply]:
        # A repeat costs a client five bytes and the broker thousands, so each is answered once.
        resources = {}
        for resource in request.resources:
            resources[_key(resource)] = resource
            yield
        results = []
        #: Most topics have the same settings, and so can share their part of the response.
        shared: dict[object, list[DescribeConfigsResourceResult]] = {}
        for identity, resource in resources.items():
            keys = frozenset(resource.configuration_keys or ())
            is_topic = resource.resource_type == ResourceType.TOPIC
            topic = self.view.image.topics.get(resource.resource_name) if is_topic else None
            kind = keys, (tuple(topic.settings.items()) if topic else identity)
            try:
                if (entries := shared.get(kind)) is None:
                    settings = self._settings(resource)
                    entries = [_entry(request, s) for s in settings if not keys or s.name in keys]
                    shared[kind] = entries
            except KafkaError as error:
                results.append(DescribeConfigsResult(error.code, error.message, *identity))
                yield
            else:
                results.append(DescribeConfigsResult(ErrorCode.NONE, "", *identity, entries))
                yield from itertools.repeat(None, _STEPS_PER_RESOURCE)
        return DescribeConfigsResponse(results=results)

    def _settings(self, resource: DescribeConfigsResource) -> list[Description]:
        view = self.view
        cluster, node = view.overrides()
        if resource.resource_type == ResourceType.TOPIC:
            check_topic_name(resource.resource_name)
            topic = self.administration.topic(resource.resource_name)
            return view.static.describe_topic(topic.settings, cluster, node)
        if resource.resource_type == ResourceType.GROUP:
            check_group_id(resource.resource_name)
            own = view.image.group_overrides.get(resource.resource_name)
            return view.static.describe_group(own.settings if own else {}, cluster, node)
        if resource.resource_type != ResourceType.BROKER:
            raise has_no_settings(resource.resource_type)
        node_id = broker_named(resource.resource_name)
        if node_id is None:
            settings = view.static.describe_broker(cluster)
            return [setting for setting in settings if setting.source is ConfigSource.CLUSTER]
        if node_id != view.node_id:
            reason = f"This is broker {view.node_id}. Only broker {node_id} knows its own settings."
            raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
        return view.static.describe_broker(cluster, node)


def _entry(request: DescribeConfigsRequest, setting: Description) -> DescribeConfigsResourceResult:
    synonyms = setting.synonyms if request.include_synonyms else ()
    return DescribeConfigsResourceResult(
        name=setting.name,
        value=setting.value,
        read_only=setting.read_only,
        is_sensitive=setting.is_sensitive,
        config_source=setting.source,
        synonyms=[DescribeConfigsSynonym(*synonym) for synonym in synonyms],
        config_type=setting.type,
        documentation=setting.doc if request.include_documentation else None,
    )


class AlterConfigsApi(Api):
    """Replaces all the overrides of a topic, group or broker."""

    versions = range(0, 3)
    needs = Each("resources", _on_resource(Operation.ALTER_CONFIGS), "responses")

    administration: Administration
    long_work: LongWork

    async def handle(self, call: Call, request: AlterConfigsRequest) -> AlterConfigsResponse:
        def edit_of(resource: AlterConfigsResource) -> SettingsEdit:
            return replacing([Alteration(c.name, c.value) for c in resource.configs])

        results = await _configure_each(self.long_work, self.administration, call, request, edit_of)
        return AlterConfigsResponse(
            responses=[AlterConfigsResourceResponse(*r) async for r in self.long_work.each(results)]
        )


class IncrementalAlterConfigsApi(Api):
    """Changes some overrides of a topic, group or broker, and keeps the rest."""

    versions = range(0, 2)
    needs = Each("resources", _on_resource(Operation.ALTER_CONFIGS), "responses")

    administration: Administration
    long_work: LongWork

    async def handle(
        self, call: Call, request: incremental.IncrementalAlterConfigsRequest
    ) -> incremental.IncrementalAlterConfigsResponse:
        def edit_of(item: incremental.AlterConfigsResource) -> SettingsEdit:
            return amending([Alteration(c.name, c.value, c.config_operation) for c in item.configs])

        results = await _configure_each(self.long_work, self.administration, call, request, edit_of)
        responses = [
            incremental.AlterConfigsResourceResponse(*result)
            async for result in self.long_work.each(results)
        ]
        return incremental.IncrementalAlterConfigsResponse(responses=responses)


class ListConfigResourcesApi(Api):
    """The topics, the brokers, and the groups that have settings of their own."""

    versions = range(0, 2)
    needs = OnCluster(Operation.DESCRIBE_CONFIGS)

    view: ClusterView
    long_work: LongWork

    async def handle(
        self, call: Call, request: ListConfigResourcesRequest
    ) -> ListConfigResourcesResponse:
        if call.version == 0:  # It lists only subscriptions to client metrics.
            return ListConfigResourcesResponse()
        types = frozenset(request.resource_types or ResourceType)
        if not types.issubset(ResourceType):
            return ListConfigResourcesResponse(error_code=ErrorCode.UNSUPPORTED_VERSION)
        image = self.view.image
        resources = []
        if ResourceType.BROKER in types:
            resources += [
                ConfigResource(str(n), ResourceType.BROKER) for n in sorted(image.brokers)
            ]
        if ResourceType.TOPIC in types:
            resources += [
                ConfigResource(name, ResourceType.TOPIC)
                async for name in self.long_work.each(sorted(image.topics))
            ]
        if ResourceType.GROUP in types:
            resources += [
                ConfigResource(group_id, ResourceType.GROUP)
                async for group_id in self.long_work.each(sorted(image.group_overrides))
            ]
        return ListConfigResourcesResponse(config_resources=resources)


async def _configure_each(
    long_work: LongWork,
    administration: Administration,
    call: Call,
    request: AlterConfigsRequest | incremental.IncrementalAlterConfigsRequest,
    edit_of: Callable[[Any], SettingsEdit],
) -> list[tuple[ErrorCode, str | None, int, str]]:
    """Edit each resource's settings, and give its error, message, type and name."""
    editor = (call.session.principal, call.session.host) if call.authorizer.is_on else ()

    async def configure(resource: Any) -> None:
        edit = edit_of(resource)
        if _key(resource) == (ResourceType.TOPIC, ""):
            reason = "Name a topic. The defaults of all topics are settings of the brokers."
            raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
        await administration.configure(
            *_key(resource), edit, validate_only=request.validate_only, editor=editor
        )

    resource: Any
    async for resource in long_work.each(request.resources):
        check_short(resource.configs, "settings for one resource")
    outcomes = await apply_each(long_work, request.resources, _key, configure)
    return [
        (*error_of(outcome), *_key(resource))
        async for resource, outcome in long_work.each(outcomes)
    ]


def _key(resource: Any) -> tuple[int, str]:
    return resource.resource_type, resource.resource_name
