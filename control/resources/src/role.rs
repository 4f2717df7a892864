/// Something that resources of a kind do. Code asks whether a kind has a role, and does not list
/// kinds, so that a new kind works wherever its roles do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A Destination can refer to it.
    Addressable,
    /// It takes events at a path of its own on Leat's listener.
    Endpoint,
    /// The events that producers post to its address are stored.
    Ingress,
    /// It takes events and stores none. They stay with their sender until it is done with them.
    Processor,
    /// It passes events on to a `sink` or a Broker as they come.
    Forwards,
    /// It keeps events itself until its subscribers have them. A source's subscriber is its sink.
    HoldsEvents,
    /// A Subscription can subscribe to it.
    Channel,
    /// Its subscribers get events in order unless they say otherwise.
    OrderedByDefault,
    /// Each resource chooses the backend for its events.
    ChoosesBackend,
    /// It subscribes to a Broker or a channel.
    Subscriber,
    /// It consists of channels and Subscriptions.
    Flow,
    /// It sends events to a `sink`.
    Source,
    /// It is a source that reads from a server which keeps the events, so it can be paused or slowed
    /// down.
    Consumer,
    /// It is a source that makes an event of each request to its address.
    Webhook,
    /// It runs programs, whose output is its log.
    RunsPrograms,
    /// It only holds settings for other resources, and has no status.
    Configuration,
    /// It is stored, and has no effect.
    Inert,
}
