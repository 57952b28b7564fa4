"""What operators ask of any Kafka. The commands and the console only parse and render.

Nothing here needs a terminal: remarks, progress and the wish to stop pass through callbacks, and
an operation that can destroy data is planned first, so that its caller may ask a person.

`lag`, `jobs`, `backlogs`, `health`, `queue_health`, `offsets` and `records.pages` do no I/O of
their own, so a broker can use them without loading librdkafka. The rest reaches a cluster through
`kafka.connection`.
"""
