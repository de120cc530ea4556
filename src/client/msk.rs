//! Tokens for Amazon MSK's IAM login. A token is a presigned URL for the action
//! `kafka-cluster:Connect`, in base64, and goes to the broker by OAUTHBEARER.

use std::time::{Duration, UNIX_EPOCH};

use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign,
};
use aws_sigv4::sign::v4;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use object_store::aws::AwsCredential;
use url::Url;

use crate::base::{Error, Result, System, Timestamp};
use crate::protocol::Secret;
use crate::store::AwsCredentials;

const LIFETIME: Duration = Duration::from_secs(900);

pub struct MskSigner {
    pub region: String,
    pub credentials: AwsCredentials,
    pub system: System,
}

impl MskSigner {
    pub(super) async fn token(&self) -> Result<Secret> {
        let credential = self.credentials.get().await.map_err(|error| error.at("AWS_MSK_IAM"))?;
        let url = presign(&credential, &self.region, self.system.now())?;
        Ok(Secret(URL_SAFE_NO_PAD.encode(url.as_str())))
    }
}

fn presign(credential: &AwsCredential, region: &str, now: Timestamp) -> Result<Url> {
    fn failed(cause: impl ToString) -> Error {
        Error::usage(format_args!("cannot sign an AWS_MSK_IAM token: {}", cause.to_string()))
    }
    let AwsCredential { key_id, secret_key, token } = credential;
    let identity = aws_credential_types::Credentials::new(
        key_id,
        secret_key,
        token.clone(),
        None,
        "frostline",
    )
    .into();
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFETIME);
    let parameters = v4::SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("kafka-cluster")
        .time(UNIX_EPOCH + now.since(Timestamp(0)))
        .settings(settings);
    let mut url = Url::parse(&format!(
        "https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect"
    ))
    .map_err(failed)?;
    let request =
        SignableRequest::new("GET", url.as_str(), std::iter::empty(), SignableBody::Bytes(&[]))
            .map_err(failed)?;
    let signed = sign(request, &parameters.build().map_err(failed)?.into()).map_err(failed)?;
    // AWS's own clients add their name after signing.
    let agent = concat!("frostline/", env!("CARGO_PKG_VERSION"));
    url.query_pairs_mut().extend_pairs(signed.output().params()).append_pair("User-Agent", agent);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The signatures are those that aws-msk-iam-sasl-signer-python 1.0.2 gives for these inputs.
    #[test]
    fn a_token_has_the_signature_that_amazons_own_signer_gives() {
        for (token, signature) in [
            (None, "aabdd0949aed6bb076f1e4d604275606556e8603b37cc408c060be1e1d0bc91f"),
            (Some("a+b/c=="), "2c330572377b3955b2f00739c11eead1f1120b476259502029741fa4e87b7f88"),
        ] {
            let credential = AwsCredential {
                key_id: "AKIDEXAMPLE".into(),
                secret_key: "example/secret+key".into(),
                token: token.map(str::to_owned),
            };
            let url = presign(&credential, "eu-west-1", Timestamp(1_800_000_000_000)).unwrap();
            let query: BTreeMap<_, _> = url.query_pairs().collect();
            assert_eq!(query["X-Amz-Signature"], signature);
            assert_eq!(query.get("X-Amz-Security-Token").map(|it| &**it), token);
        }
    }
}
