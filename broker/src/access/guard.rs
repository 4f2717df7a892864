use std::fmt;

use axum::http::{HeaderValue, StatusCode};
use leat_event::Event;
use leat_filter::Filter;
use leat_platform::tokens::is_same;

use super::Issuers;
use crate::problem::Problem;

/// Decides who may send which events to an endpoint. With policies, a token only gives a sender its
/// name, and the policies decide.
pub struct Guard {
    pub tokens: Option<Tokens>,
    pub policies: Option<Policies>,
}

pub struct Tokens {
    /// Each token with its name. If there are none, the Secret cannot be used.
    pub entries: Vec<(String, String)>,
    /// Subscribers and sources in these namespaces need no token. The endpoint's own is among them,
    /// since their authors can read the Secret anyway.
    pub namespaces: Vec<String>,
}

pub struct Policies {
    /// An event is admitted if any one rule admits it.
    pub rules: Vec<Rule>,
    /// The rules of policies that are no longer declared. They admit only senders that are draining too.
    pub draining_rules: Vec<Rule>,
    /// The uid and the generation of each policy.
    pub versions: Vec<(String, Option<u64>)>,
    /// Whether some policy cannot be enforced. A sender that is refused may then be admitted later.
    pub is_incomplete: bool,
    /// A JWT has to be for one of these.
    pub audiences: Vec<String>,
}

pub struct Rule {
    /// The senders' names. One that ends in `*` stands for all that begin so.
    pub subjects: Vec<String>,
    pub filter: Filter,
}

/// What a sender shows of itself.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub token: Option<&'a str>,
    /// The identity and the namespace of a sender within Leat.
    pub insider: Option<(&'a str, &'a HeaderValue)>,
    pub is_draining: bool,
}

/// The filters of the rules that name a sender. It is `None` where no policy applies.
pub(crate) struct Pass<'a>(Option<Vec<&'a Filter>>, &'a Guard);

impl Guard {
    /// Checks the sender. This needs no event, so that a stranger's body is never read.
    pub(crate) async fn admit(
        &self,
        claim: Claim<'_>,
        issuers: &Issuers,
    ) -> Result<Pass<'_>, Problem> {
        let entries = self.tokens.iter().flat_map(|tokens| &tokens.entries);
        let matching =
            entries.filter(|(_, token)| claim.token.is_some_and(|given| is_same(token, given)));
        let mut names = Vec::from_iter(matching.map(|(name, _)| name.clone()));
        let unknown = || {
            self.refusal(
                StatusCode::UNAUTHORIZED,
                "the token is missing or wrong; send Authorization: Bearer TOKEN",
            )
        };
        let Some(policies) = &self.policies else {
            let mut trusted = self.tokens.iter().flat_map(|tokens| &tokens.namespaces);
            let is_trusted =
                claim.insider.is_some_and(|(_, namespace)| trusted.any(|name| namespace == name));
            return if is_trusted || !names.is_empty() {
                Ok(Pass(None, self))
            } else {
                Err(unknown())
            };
        };
        names.extend(claim.insider.map(|(identity, _)| identity.to_owned()));
        if names.is_empty() {
            let token = claim.token.ok_or_else(unknown)?;
            names.push(
                Box::pin(issuers.verify(token, &policies.audiences)).await?.ok_or_else(unknown)?,
            );
        }
        let draining = policies.draining_rules.iter().filter(|_| claim.is_draining);
        let naming = policies
            .rules
            .iter()
            .chain(draining)
            .filter(|rule| names.iter().any(|name| rule.names(name)));
        match Vec::from_iter(naming.map(|rule| &rule.filter)) {
            filters if filters.is_empty() => {
                let detail = format!(
                    "no EventPolicy admits {:?}; add it to one's spec.from",
                    names.join(" or ")
                );
                // After a rename, the backlog under the old name must not turn into dead letters.
                let status = if claim.is_draining {
                    StatusCode::SERVICE_UNAVAILABLE
                } else {
                    StatusCode::FORBIDDEN
                };
                Err(self.refusal(status, &detail))
            }
            filters => Ok(Pass(Some(filters), self)),
        }
    }

    /// A sender gives up after a 401 or a 403, so it is told to come back while the fault may be ours.
    fn refusal(&self, status: StatusCode, detail: &str) -> Problem {
        let later = |detail: &str| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail);
        if self.policies.as_ref().is_some_and(|policies| policies.is_incomplete) {
            later("one of its EventPolicies cannot be enforced; see its status")
        } else if status == StatusCode::UNAUTHORIZED
            && self.tokens.as_ref().is_some_and(|tokens| tokens.entries.is_empty())
        {
            later("its token-secret cannot be used; see its status")
        } else {
            Problem::new(status, detail)
        }
    }
}

impl Pass<'_> {
    /// Checks the events. One that is not admitted refuses them all.
    pub fn check(&self, events: &[Event]) -> Result<(), Problem> {
        let Self(Some(filters), guard) = self else { return Ok(()) };
        let Some(refused) =
            events.iter().find(|event| !filters.iter().any(|filter| filter.matches(event)))
        else {
            return Ok(());
        };
        let detail = format!(
            "the event {:?} matches the filters of no EventPolicy that names its sender",
            refused.id()
        );
        Err(guard.refusal(StatusCode::FORBIDDEN, &detail))
    }
}

impl Rule {
    fn names(&self, sender: &str) -> bool {
        self.subjects.iter().any(|subject| match subject.strip_suffix('*') {
            Some(prefix) => sender.starts_with(prefix),
            None => sender == subject,
        })
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Guard")
    }
}
