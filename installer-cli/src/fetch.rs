//! Reading inputs from the API server.

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::client::{Api, CONCURRENCY};
use installer_api::input::{Content, Input};
use installer_api::report::{Reason, Report};
use installer_api::retry::until_answered;

use crate::disk::Result;

/// Inputs, each with its content. `None` is an optional one that is absent.
pub type Fetched = Vec<(Input, Option<Content>)>;

/// Reads each input under the name that `stored_as` gives it, a few at a time.
pub async fn each(
    api: &Api,
    namespace: &str,
    inputs: &[Input],
    stored_as: impl Fn(&str) -> String,
) -> Result<Vec<Option<Content>>> {
    let reads: Vec<_> = inputs
        .iter()
        .map(|input| {
            let (kind, name) = (input.kind, stored_as(&input.name));
            async move {
                let name = &name;
                until_answered(api, |api| async move { Content::fetch(&api, namespace, kind, name).await }).await
            }
        })
        .collect();
    Ok(stream::iter(reads).buffered(CONCURRENCY).try_collect().await?)
}

/// The same, where only an optional input may be absent.
pub async fn all(api: &Api, namespace: &str, inputs: &[Input], stored_as: impl Fn(&str) -> String) -> Result<Fetched> {
    let fetched: Vec<_> = inputs.iter().cloned().zip(each(api, namespace, inputs, &stored_as).await?).collect();
    match fetched.iter().find(|(input, content)| content.is_none() && !input.optional) {
        None => Ok(fetched),
        Some((input, _)) => Err(Report::new(
            Reason::InstallerFailed,
            format!(
                "{} does not exist in {namespace}; create it, or list it as optional",
                input.kind.describe(&stored_as(&input.name))
            ),
        )),
    }
}
