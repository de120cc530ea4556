//! A cluster's ACLs.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::{CreateAclsRequest, DescribeAclsRequest};
use serde::{Deserialize, Serialize};

use super::Client;
use super::own_client::{check_code, check_write};
use crate::base::Result;
use crate::protocol::text;

/// In a filter, this code matches every resource type, pattern type, operation and permission.
const ANY: i8 = 1;
const ACLS_PER_REQUEST: usize = 1000;

/// One ACL. The numbers are the codes of Kafka's protocol, so that a kind which a later Kafka adds
/// is kept as it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub resource_type: i8,
    pub resource_name: String,
    pub pattern_type: i8,
    pub principal: String,
    pub host: String,
    pub operation: i8,
    pub permission_type: i8,
}

impl Acl {
    pub const TOPIC: i8 = 2;
    pub const GROUP: i8 = 3;
    pub const LITERAL: i8 = 3;
    pub const PREFIXED: i8 = 4;

    /// Whether it applies to the resource of this name, given that the type is the same.
    pub fn covers(&self, name: &str) -> bool {
        match self.pattern_type {
            Self::PREFIXED => name.starts_with(&self.resource_name),
            _ => self.resource_name == name || self.resource_name == "*",
        }
    }
}

pub(super) fn acls_request() -> DescribeAclsRequest {
    DescribeAclsRequest::default()
        .with_resource_type_filter(ANY)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(ANY)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(ANY)
        .with_permission_type(ANY)
}

impl Client {
    pub async fn has_authorizer(&self) -> Result<bool> {
        let request = acls_request().with_principal_filter(Some(text("User:")));
        Ok(self.ask(None, &request).await?.error_code != ResponseError::SecurityDisabled.code())
    }

    /// An ACL that exists already is no error.
    pub async fn create_acls(&self, acls: &[Acl]) -> Result<()> {
        for acls in acls.chunks(ACLS_PER_REQUEST) {
            let creations = acls.iter().map(|acl| {
                AclCreation::default()
                    .with_resource_type(acl.resource_type)
                    .with_resource_name(text(&acl.resource_name))
                    .with_resource_pattern_type(acl.pattern_type)
                    .with_principal(text(&acl.principal))
                    .with_host(text(&acl.host))
                    .with_operation(acl.operation)
                    .with_permission_type(acl.permission_type)
            });
            let request = CreateAclsRequest::default().with_creations(creations.collect());
            for result in self.ask(None, &request).await?.results {
                check_write("CreateAcls", result.error_code, result.error_message.as_deref())?;
            }
        }
        Ok(())
    }

    /// Every ACL. A cluster without an authorizer has none.
    pub async fn acls(&self) -> Result<BTreeSet<Acl>> {
        let response = self.ask(None, &acls_request()).await?;
        if response.error_code != ResponseError::SecurityDisabled.code() {
            check_code("DescribeAcls", response.error_code)?;
        }
        let acls = response.resources.iter().flat_map(|resource| {
            resource.acls.iter().map(|acl| Acl {
                resource_type: resource.resource_type,
                resource_name: resource.resource_name.to_string(),
                pattern_type: resource.pattern_type,
                principal: acl.principal.to_string(),
                host: acl.host.to_string(),
                operation: acl.operation,
                permission_type: acl.permission_type,
            })
        });
        Ok(acls.collect())
    }
}
