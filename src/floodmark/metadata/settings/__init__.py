"""Broker and topic settings, under Kafka's names and units.

Each is declared once, as a field of `BrokerSettings` or `TopicSettings`. Validation,
DescribeConfigs and docs/settings.md all come from that. Nothing here touches the outside world.
"""

from floodmark.metadata.settings.broker import BROKER_SETTINGS, BrokerSettings
from floodmark.metadata.settings.declaration import ConfigType, Setting, SettingError
from floodmark.metadata.settings.endpoints import Endpoint, parse_endpoint
from floodmark.metadata.settings.layers import ConfigSource, Description, Synonym
from floodmark.metadata.settings.listeners import ListenerSettings
from floodmark.metadata.settings.overrides import (
    is_list_setting,
    validate_broker_overrides,
    validate_topic_overrides,
)
from floodmark.metadata.settings.static import StaticSettings
from floodmark.metadata.settings.topic import TOPIC_SETTINGS, TopicSettings

__all__ = [
    "BROKER_SETTINGS",
    "TOPIC_SETTINGS",
    "BrokerSettings",
    "ConfigSource",
    "ConfigType",
    "Description",
    "Endpoint",
    "ListenerSettings",
    "Setting",
    "SettingError",
    "StaticSettings",
    "Synonym",
    "TopicSettings",
    "is_list_setting",
    "parse_endpoint",
    "validate_broker_overrides",
    "validate_topic_overrides",
]
