//! A cluster's ACLs.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeAclsRequest;
use serde::{Deserialize, Serialize};

use super::Client;
use super::own_client::check_code;
use crate::base::Result;

/// In a filter, this code matches every resource type, pattern type, operation and permission.
const ANY: i8 = 1;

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
