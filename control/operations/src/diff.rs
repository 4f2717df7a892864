//! Says which of the retained events each Trigger would gain or lose with another filter.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;
use leat_broker::inspect::{Scan, Verdicts};
use leat_event::Event;
use leat_filter::Filter;
use leat_resources::kinds::eventing::filter_of;
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{Key, Lookup, parent_of};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::operations::Operations;
use crate::outcome::Outcome;
use crate::reporter::Reporter;

const EXAMPLES: usize = 5;
const MOST_TYPES: usize = 20;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    namespace: String,
    /// Each Trigger's Broker and filter by its name, or null for one that would be removed.
    triggers: BTreeMap<String, Option<(String, Arc<Filter>)>>,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    since: Option<Timestamp>,
}

#[derive(Debug, Default, Serialize)]
struct Events {
    count: u64,
    /// Further types count only toward the total.
    types: BTreeMap<String, u64>,
    /// The ids of the last that were read.
    examples: VecDeque<String>,
}

/// A filter that a Trigger has now, or would have.
struct Side<'a> {
    trigger: &'a str,
    is_new: bool,
    filter: Arc<Filter>,
}

impl Operations {
    pub(crate) async fn diff(
        &self,
        Request { namespace, triggers, since }: Request,
        reporter: &Reporter,
    ) -> Outcome {
        let (mut by_broker, mut changes) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<&str, [Events; 2]>::new());
        for (trigger, new) in &triggers {
            let live = self
                .cache
                .get(&Key::new(&TRIGGER, &namespace, trigger))
                .filter(|live| !live.is_draining());
            let old =
                live.and_then(|live| Some((parent_of(&live)?.name, Arc::new(filter_of(&live)))));
            for (is_new, side) in [(false, &old), (true, new)].into_iter().filter(|_| old != *new) {
                if let Some((broker, filter)) = side.clone() {
                    by_broker.entry(broker).or_default().push(Side { trigger, is_new, filter });
                    changes.entry(trigger).or_default();
                }
            }
        }
        let (mut searched, mut unknown) = (0, Vec::new());
        for (broker, sides) in by_broker {
            let key = Key::new(&BROKER, &namespace, &broker);
            let Some(channel) = self.runtime.channel(&key) else {
                unknown.extend(self.cache.get(&key).map(|_| format!("{key}: it is not open")));
                continue;
            };
            let verdicts = Verdicts::new(sides.iter().map(|side| side.filter.clone()).collect());
            let mut scan = Scan::new(channel.log().clone(), since, None).await?;
            let total = scan.left();
            while let Some((_, records)) = scan.next().await? {
                searched += records.len();
                reporter.progress(total - scan.left(), total);
                let judged = verdicts.judge(records, |record, places| {
                    let matched = BTreeSet::from_iter(
                        places.iter().map(|place| (sides[*place].trigger, sides[*place].is_new)),
                    );
                    for (trigger, is_new) in matched
                        .iter()
                        .filter(|(trigger, is_new)| !matched.contains(&(*trigger, !is_new)))
                    {
                        changes.entry(trigger).or_default()[usize::from(*is_new)]
                            .add(&record.event);
                    }
                });
                judged.await;
            }
        }
        for (trigger, [loses, gains]) in changes {
            reporter.item(json!({"namespace": namespace, "subscriber": format!("trigger/{trigger}"), "gains": gains, "loses": loses})).await;
        }
        Ok(json!({"searched": searched, "unknown": unknown}))
    }
}

impl Events {
    fn add(&mut self, event: &Event) {
        let kind = event.text("type").unwrap_or_default();
        if self.types.len() < MOST_TYPES || self.types.contains_key(&*kind) {
            *self.types.entry(kind.into_owned()).or_default() += 1;
        }
        self.count += 1;
        self.examples.truncate(EXAMPLES - 1);
        self.examples.push_front(event.id().into_owned());
    }
}
