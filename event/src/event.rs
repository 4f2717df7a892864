use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU64;

use bytes::Bytes;

use crate::field::{Field, Fields, Form};
use crate::{Value, limits};

const TRACEPARENT: &str = "traceparent";
/// What an event takes in memory beyond its bytes, roughly.
pub(crate) const MEMORY_OVERHEAD: usize = 384;

/// A valid CloudEvent. Cloning shares the bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Event {
    pub(crate) fields: Bytes,
    pub(crate) data: Option<Bytes>,
    /// The data came as a JSON value with no `datacontenttype`.
    pub(crate) implied_json: bool,
    pub(crate) ttl: u8,
    pub(crate) hops: u16,
    pub(crate) lineage: Option<Lineage>,
}

/// Says which delivery has put an event into its channel, so that a trace can follow replies and hops. Both
/// fields are digests, and no sink sees them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lineage {
    /// Stands for the event that came from outside, and is the same in all that follows from it.
    pub root: NonZeroU64,
    pub delivery: NonZeroU64,
}

impl Lineage {
    pub(crate) fn to_number(self) -> u128 {
        u128::from(self.root.get()) << 64 | u128::from(self.delivery.get())
    }

    pub(crate) fn from_number(number: u128) -> Option<Self> {
        Some(Self {
            root: NonZeroU64::new((number >> 64) as u64)?,
            delivery: NonZeroU64::new(number as u64)?,
        })
    }
}

impl Event {
    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        self.fields().find(|field| field.is_attribute(name)).map(|field| field.value())
    }

    pub fn text(&self, name: &str) -> Option<Cow<'_, str>> {
        self.get(name).map(Value::into_text)
    }

    pub fn id(&self) -> Cow<'_, str> {
        self.text("id").unwrap_or_default()
    }

    /// Every attribute, in the order in which it was sent.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.fields()
            .filter(|field| field.form != Form::Context)
            .map(|field| (field.name(), field.value()))
    }

    pub fn data(&self) -> Option<&Bytes> {
        self.data.as_ref()
    }

    /// About the most memory that the event takes. The buffer of its attributes may be half empty.
    pub fn memory_len(&self) -> usize {
        2 * self.fields.len() + self.data.as_ref().map_or(0, Bytes::len) + MEMORY_OVERHEAD
    }

    /// The `datacontenttype`, stated or implied.
    pub fn content_type(&self) -> Option<Cow<'_, str>> {
        self.text("datacontenttype").or(self.implied_json.then_some("application/json".into()))
    }

    /// Knative's `knativebrokerttl`: how many more Brokers the event may enter, this one
    /// included. It is not among the attributes, since subscribers never see it.
    pub fn ttl(&self) -> u8 {
        self.ttl
    }

    #[must_use]
    pub fn with_ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    /// How many channels the event, or the event that it replies to, has passed through since the
    /// last Broker.
    pub fn hops(&self) -> u16 {
        self.hops
    }

    #[must_use]
    pub fn with_hops(self, hops: u16) -> Self {
        Self { hops, ..self }
    }

    pub fn lineage(&self) -> Option<Lineage> {
        self.lineage
    }

    #[must_use]
    pub fn with_lineage(self, lineage: Option<Lineage>) -> Self {
        Self { lineage, ..self }
    }

    #[must_use]
    pub fn without_data(self) -> Self {
        Self { data: None, ..self }
    }

    #[must_use]
    pub fn with_data(self, data: impl Into<Bytes>) -> Self {
        Self { data: Some(data.into()), ..self }
    }

    /// Sets an extension, replacing any of that name. The name must be one that
    /// [`check_extension_name`](crate::check_extension_name) accepts.
    #[must_use]
    pub fn with_extension(self, name: &str, text: &str) -> Self {
        self.with_field(Field { form: Form::Text, name: name.as_bytes(), bytes: text.as_bytes() })
    }

    /// Applies Knative's `ceOverrides`, whose names may be in any case.
    #[must_use]
    pub fn with_overrides(self, extensions: &BTreeMap<String, String>) -> Self {
        let set = |event: Self, (name, value): (&String, &String)| {
            event.with_extension(&name.to_ascii_lowercase(), value)
        };
        extensions.iter().fold(self, set)
    }

    /// The W3C trace context: the header that the event came with, or else its extension.
    pub fn traceparent(&self) -> Option<Cow<'_, str>> {
        let header = self.context().find(|field| field.name == TRACEPARENT.as_bytes());
        header.map(|field| field.value().into_text()).or_else(|| self.text(TRACEPARENT))
    }

    /// Sets the `traceparent` header. The extension of that name belongs to the producer, and is
    /// unchanged.
    #[must_use]
    pub fn with_traceparent(self, text: &str) -> Self {
        self.with_field(Field {
            form: Form::Context,
            name: TRACEPARENT.as_bytes(),
            bytes: text.as_bytes(),
        })
    }

    /// Removes the `tracestate` header, which has no meaning in another trace.
    #[must_use]
    pub fn without_tracestate(self) -> Self {
        self.without(|field| field.form == Form::Context && field.name == b"tracestate")
    }

    /// Removes what is meant only for the systems behind Leat: Knative's own attributes and headers,
    /// `baggage` and `x-request-id`.
    #[must_use]
    pub fn without_internals(self) -> Self {
        self.without(|field| {
            field.name.starts_with(b"knative")
                || field.name == b"baggage"
                || field.name == b"x-request-id"
        })
    }

    fn without(self, is_unwanted: impl Fn(&Field<'_>) -> bool) -> Self {
        let mut fields = Vec::with_capacity(self.fields.len());
        self.fields()
            .filter(|field| !is_unwanted(field))
            .for_each(|field| field.write(&mut fields));
        Self { fields: fields.into(), ..self }
    }

    fn with_field(self, added: Field<'_>) -> Self {
        let mut fields =
            Vec::with_capacity(self.fields.len() + added.name.len() + added.bytes.len() + 4);
        let is_header = |field: &Field<'_>| field.form == Form::Context;
        let stays =
            |field: &Field<'_>| field.name != added.name || is_header(field) != is_header(&added);
        if self.fields().all(|field| stays(&field)) {
            fields.extend_from_slice(&self.fields);
        } else {
            self.fields().filter(stays).for_each(|field| field.write(&mut fields));
        }
        added.write(&mut fields);
        Self { fields: fields.into(), ..self }
    }

    /// Marks this event as a reply to `cause`: it inherits the TTL, the hop count, the lineage, and the trace
    /// headers that it does not set itself. The trace headers by themselves are kept within an
    /// event's limits, since a chain of replies could otherwise gather them without end.
    #[must_use]
    pub fn caused_by(self, cause: &Event) -> Self {
        let mut fields = self.fields.to_vec();
        let size = |field: Field<'_>| field.name.len() + field.bytes.len();
        let (mut count, mut bytes) =
            (self.context().count(), self.context().map(size).sum::<usize>());
        for inherited in cause.context() {
            if !self.context().any(|field| field.name == inherited.name)
                && limits::exceeded(count + 1, bytes + size(inherited)).is_none()
            {
                (count, bytes) = (count + 1, bytes + size(inherited));
                inherited.write(&mut fields);
            }
        }
        Self {
            fields: fields.into(),
            ttl: cause.ttl,
            hops: cause.hops,
            lineage: cause.lineage,
            ..self
        }
    }

    pub(crate) fn fields(&self) -> Fields<'_> {
        Fields(&self.fields)
    }

    /// Whether its attributes are too short to come near any limit, which spares measuring them.
    pub(crate) fn has_few_attributes(&self) -> bool {
        self.fields.len() <= limits::MAX_ATTRIBUTES * limits::SMALLEST_FIELD
    }

    /// Whether it needs [`EXTENDED`](limits::EXTENDED) to be accepted.
    pub(crate) fn is_extended(&self) -> bool {
        !self.has_few_attributes() && limits::check(self.fields(), false).is_err()
    }

    fn context(&self) -> impl Iterator<Item = Field<'_>> {
        self.fields().filter(|field| field.form == Form::Context)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.attributes()).entry(&"data", &self.data).finish()
    }
}
