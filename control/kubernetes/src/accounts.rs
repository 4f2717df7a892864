//! The tokens of service accounts, and the keys that sign them.

use std::time::Duration;

use jiff::Timestamp;
use leat_plan::{identity_of, sender_named};
use leat_resources::kinds::inert::SERVICE_ACCOUNT;
use leat_resources::{Lookup, Object};
use serde_json::{Value, json};

use crate::api::{Api, ApiError};
use crate::collection::Collection;
use crate::disk::SIGNING_KEYS;
use crate::mirror::Mirror;

const LIFETIME: Duration = Duration::from_secs(3600);

/// Returns a token and how long it lasts. Without an audience it is for the API server.
pub(crate) async fn token(
    api: &Api,
    namespace: &str,
    account: &str,
    audience: Option<&str>,
) -> Result<(String, Duration), ApiError> {
    if !leat_resources::fields::is_subdomain(account) {
        return Err(ApiError::Status {
            code: 422,
            message: format!("{account:?} cannot be the name of a service account"),
        });
    }
    let path = Collection::of(&SERVICE_ACCOUNT, Some(namespace)).path_of(account) + "/token";
    let request = json!({"spec": {"audiences": audience.map(|audience| [audience]), "expirationSeconds": LIFETIME.as_secs()}});
    let answer = api.create(&path, &request).await?;
    let expiry = answer["status"]["expirationTimestamp"]
        .as_str()
        .and_then(|time| time.parse::<Timestamp>().ok());
    let granted =
        expiry.and_then(|expiry| Duration::try_from(expiry.duration_since(Timestamp::now())).ok());
    Ok((
        answer["status"]["token"].as_str().unwrap_or_default().to_owned(),
        granted.unwrap_or(LIFETIME).min(LIFETIME),
    ))
}

/// A sender's account is made with its first token, since most senders never need one.
pub(crate) async fn sender_token(
    api: &Api,
    mirror: &Mirror,
    identity: &str,
    audience: &str,
) -> Result<(String, Duration), String> {
    let sender = sender_named(identity)
        .and_then(|key| mirror.cache.get(&key))
        .ok_or("the sender has been deleted")?;
    let (namespace, identity) = (&sender.metadata.namespace, identity_of(&sender.key()));
    let account = identity.rsplit(':').next().unwrap_or_default();
    let issued = async {
        match token(api, namespace, account, Some(audience)).await {
            Err(error) if error.code() == 404 => create_account(api, &sender, account).await?,
            other => return other,
        }
        token(api, namespace, account, Some(audience)).await
    };
    issued
        .await
        .map_err(|why| format!("cannot get a token of the service account {account}: {why}"))
}

async fn create_account(api: &Api, sender: &Object, name: &str) -> Result<(), ApiError> {
    let account = json!({"metadata": {"name": name, "ownerReferences": [sender.as_owner()]}, "automountServiceAccountToken": false});
    match api
        .create(
            &Collection::of(&SERVICE_ACCOUNT, Some(&sender.metadata.namespace)).path(),
            &account,
        )
        .await
    {
        Err(error) if error.code() != 409 => Err(error),
        _ => Ok(()),
    }
}

/// Returns the cluster's JWK set. While the API server is away, it is the one that was fetched last.
pub(crate) async fn signing_keys(api: &Api, mirror: &Mirror) -> Result<Value, String> {
    let fetched = api.get("/openid/v1/jwks").await;
    let keys = fetched.clone().ok().flatten();
    let known = mirror.save(move |state| {
        let saved: Option<Value> = state.disk.get(SIGNING_KEYS);
        if keys.is_some() && keys != saved {
            state.disk.set(SIGNING_KEYS.into(), &keys);
        }
        saved
    });
    let saved = known.await.ok().flatten();
    match fetched {
        Ok(Some(keys)) => Ok(keys),
        Ok(None) => {
            Err("the API server publishes no keys for its tokens; give it --service-account-issuer"
                .into())
        }
        Err(why) => saved.ok_or(format!("cannot fetch the keys of the cluster's tokens: {why}")),
    }
}
