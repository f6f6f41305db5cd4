//! Folders of YAML.

use crate::lab::{Lab, assert_has};

const AWKWARD: &str = "it's: \"a\"\n- #b {{ c }} $(d) %";

const CRD: &str = "apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: rules.example.org }
spec:
  group: example.org
  scope: Namespaced
  names: { kind: Rule, plural: rules }
  versions:
    - { name: v1, served: true, storage: true, schema: { openAPIV3Schema: { type: object, x-kubernetes-preserve-unknown-fields: true } } }
";
const RULE: &str =
    "apiVersion: example.org/v1\nkind: Rule\nmetadata: { name: down }\nsay: '{{ $labels.job }} is down'\n";
const SETTINGS: &str = "apiVersion: v1
kind: ConfigMap
metadata: { name: settings }
data:
  text: {{ params.text }}
  facts: {{ namespace }} {{ pod_subnet }} {{ dns_address }} {{ dns_domain }} {{ kubernetes_version }} {{ image_repository }}
---
apiVersion: v1
kind: Secret
metadata: { name: token }
stringData:
  token: {{ secrets.token }}
";
const CLAIM: &str = "apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: { name: data }\n\
                     spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Gi } } }\n";

fn config_map(name: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{ name: {name} }}\n")
}

fn deployment(name: &str, selector: &str) -> String {
    format!(
        "apiVersion: apps/v1\nkind: Deployment\nmetadata: {{ name: {name} }}\nspec:\n  selector: {{ matchLabels: {{ app: {name} }} }}\n  \
         template:\n    metadata: {{ labels: {{ app: {name} }} }}\n    spec:\n      nodeSelector: {selector}\n      terminationGracePeriodSeconds: 0\n      \
         containers: [{{ name: a, image: 'example.org/busybox:1', args: [sleep, '3600'] }}]\n"
    )
}

pub fn are_installed_changed_pruned_repaired_and_removed(lab: &Lab) {
    for version in ["1.0", "2.0"] {
        lab.put(&format!("app/{version}/2-crd.yaml"), CRD);
        lab.put(&format!("app/{version}/10-rule.YML"), format!("\u{feff}{}", RULE.replace('\n', "\r\n")));
        lab.put(&format!("app/{version}/11-settings.yaml.tera"), SETTINGS);
        lab.put(&format!("app/{version}/12-web.yaml"), deployment("web", "{}"));
    }
    lab.put("app/1.0/13-old.yaml", format!("{}---\n{CLAIM}", config_map("old")));
    lab.put("pre.sh", "echo pre $KILN_ADDON $(kubectl get -n $KILN_NAMESPACE deployments -o name) >> /var/hooks");
    lab.put(
        "post.sh",
        "echo post $(kubectl get -n $KILN_NAMESPACE deployment web -o jsonpath={.status.readyReplicas}) >> /var/hooks",
    );
    lab.put("token", "first-secret\n");
    let app = |version: &str, text: &str| {
        format!(
            "[[addon]]\nname = 'app'\npath = 'app'\nversion = '{version}'\nnamespace = 'app'\nparams.text = {text:?}\n\
             secrets.token = {{ file = 'token' }}\nhooks = {{ pre = 'pre.sh', post = 'post.sh' }}\n"
        )
    };
    let get = |what: &str, path: &str| lab.kubectl(&format!("-n app get {what} -o jsonpath={{{path}}}"));

    assert_has(&lab.settle(&app("1.0", AWKWARD)), &["+ addon app\n", "  + Deployment web\n"]);
    assert_eq!(get("configmap settings", ".data.text"), AWKWARD);
    assert_eq!(
        get("configmap settings", ".data.facts"),
        "app 10.244.0.0/16 10.96.0.10 cluster.local 1.34.3 registry.k8s.io"
    );
    assert_eq!(get("rule down", ".say"), "{{ $labels.job }} is down");
    assert_eq!(get("secret token", ".data.token"), "Zmlyc3Qtc2VjcmV0");
    assert_has(&get("deployment web", ".metadata.managedFields[0]"), &["kiln-addon-app", "Apply"]);
    assert_eq!(lab.kiln("apply --dry-run"), "nothing to change\n");

    lab.put("token", "second-secret\n");
    lab.write(&app("2.0", "plain"));
    let plan = lab.kiln("apply --dry-run");
    assert_has(
        &plan,
        &[
            "~ addon app\n",
            "  - ConfigMap old\n",
            "  - PersistentVolumeClaim data (kept",
            "~ Secret token stringData.token: changed",
        ],
    );
    assert!(!plan.contains("-secret"), "{plan}");
    assert_eq!(lab.existing("-n app configmap/old"), "old");
    lab.settle(&app("2.0", "plain"));
    assert_eq!(get("configmap settings", ".data.text"), "plain");
    assert_eq!(lab.existing("-n app configmap/old pvc/data"), "data");

    lab.kubectl("-n app delete deployment web");
    lab.await_sh("cp-1", 120, "kubectl -n app get deployment web");
    assert_eq!(lab.sh("cp-1", "cat /var/hooks"), "pre app\npost 1\npre app deployment.apps/web\npost 1\n");

    assert_has(&lab.settle(""), &["- addon app\n"]);
    lab.await_addon("app", &["removed", "PersistentVolumeClaim data", "Namespace app", "--purge app"]);
    let all = "-n app deployment/web configmap/settings rule/down pvc/data crd/rules.example.org namespace/app";
    assert_eq!(lab.existing(all), "data rules.example.org app");
    lab.kiln("apply --yes --purge app");
    lab.kiln("status --wait 2m");
    assert_eq!(lab.existing("crd/rules.example.org namespace/app"), "");
}

pub fn a_kind_that_is_served_late_is_no_failure(lab: &Lab) {
    // A CRD is not served while another has its short name.
    let crd = CRD.replace("example.org", "late.example.org").replace("plural:", "shortNames: [taken], plural:");
    let rival = crd.replace("rules", "rivals").replace("Rule", "Rival");
    lab.put("late/1/01.yaml", format!("{crd}---\n{}", RULE.replace("example.org", "late.example.org")));
    let hook = format!(
        "kubectl apply -f - <<END\n{rival}END\nkubectl wait --for=condition=Established crd/rivals.late.example.org\n\
         (sleep 2; kubectl delete crd/rivals.late.example.org) &"
    );
    lab.put("rival.sh", hook);
    lab.settle("[[addon]]\nname = 'late'\npath = 'late'\nhooks.pre = 'rival.sh'\n");
    let said = lab.sh("cp-1", "journalctl -u kiln-node -o cat | grep 'addon late is'");
    assert!(!said.contains("failed"), "{said}");
    lab.write("");
    lab.kiln("apply --yes --purge late");
    lab.kiln("status --wait 2m");
}

pub fn a_failure_holds_only_what_it_blocks(lab: &Lab) {
    lab.put("early/1/01.yaml", RULE);
    lab.put("broken/1/01.yaml", format!("{}dta: {{}}\n---\n{}", config_map("bad"), config_map("beside")));
    lab.put("broken/1/02.yaml", config_map("behind"));
    lab.put("crds/1/01.yaml", CRD);
    lab.put("slow/1/01.yaml", deployment("slow", "{ wanted: 'yes' }"));
    lab.put("last/1/01.yaml", config_map("last"));
    let list = ["early", "broken", "crds", "slow", "last"].map(|name| {
        format!(
            "[[addon]]\nname = '{name}'\npath = '{name}'\nnamespace = 'many'\ntimeout = '1s'\nblock = {}\n",
            name == "slow"
        )
    });

    lab.hand_over(&list.concat());
    lab.await_addon("early", &["healthy"]);
    lab.await_addon("broken", &["failed", "01.yaml: ConfigMap bad", "dta"]);
    lab.await_addon(
        "slow",
        &["failed", "Deployment slow: 0 of 1 pods are available", "didn't match Pod's node affinity"],
    );
    lab.await_addon("last", &["waiting", "until slow is healthy"]);
    assert_has(&lab.kiln("status"), &["ADDON ", "\nlast ", "until slow is healthy"]);
    assert_eq!(lab.existing("-n many configmap beside behind last"), "beside");

    lab.kubectl("label node cp-1 wanted=yes");
    lab.put("broken/1/01.yaml", config_map("bad"));
    lab.settle(&list.concat());
    assert_eq!(lab.existing("-n many configmap beside behind last"), "behind last");

    // The object moves to another addon that is held up, and is never gone.
    let uid = || lab.kubectl("-n many get configmap last -o jsonpath={.metadata.uid}");
    let before = uid();
    lab.put("held.sh", "test -e /run/go");
    lab.hand_over(&list[4].replace("name = 'last'", "name = 'renamed'\nhooks.pre = 'held.sh'"));
    lab.await_addon("renamed", &["failed", "the hook held.sh failed"]);
    lab.await_addon("last", &["removing", "waits for renamed"]);
    lab.sh("cp-1", "touch /run/go");
    lab.kiln("status --wait 2m");
    assert_eq!(uid(), before);
    lab.settle("");
    assert_eq!(lab.existing("namespace/many crd/rules.example.org"), "rules.example.org");
}
