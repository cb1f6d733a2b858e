package cli

import (
	"os"
	"path/filepath"
	"testing"
)

func TestLintChecksAFolder(t *testing.T) {
	t.Parallel()
	root, elsewhere := t.TempDir(), t.TempDir()
	write := func(path, text string) {
		t.Helper()
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	lint := func(args ...string) printed { return runLine(t.Context(), t, "", append([]string{"lint"}, args...)...) }
	agreement, entry := filepath.Join(root, "shop.yaml"), filepath.Join(root, "mesh", "egress", "entry.YML")

	lint(root).want(exitFailure, "none of the files holds an agreement")
	write(agreement, "workflow: shop\nsteps:\n  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}\n")
	write(entry, "apiVersion: networking.istio.io/v1\nkind: ServiceEntry\nspec: {hosts: [bank.example]}\n")
	write(filepath.Join(root, "README.md"), "retries: 3")
	write(filepath.Join(root, ".git", "broken.yaml"), "[")
	lint(root).want(exitOK, "0 findings in 1 file. Passed over 1 file")
	lint(root, agreement, entry, root).want(exitOK, "0 findings in 1 file. Passed over 1 file")

	write(filepath.Join(elsewhere, "route.yaml"), "kind: HTTPRoute\nspec: {rules: [{retry: {attempts: 2}, backendRefs: [{name: payments}]}]}\n")
	write(filepath.Join(elsewhere, "router.hcl"), "Kind = \"service-router\"\nNumRetries = 3\n")
	for link, target := range map[string]string{filepath.Join(root, "linked"): elsewhere, filepath.Join(elsewhere, "loop"): root} {
		if err := os.Symlink(target, link); err != nil {
			t.Fatal(err)
		}
	}
	lint(root).want(exitFindings, "route.yaml:2: step shop/charge", "router.hcl:2: this may set retries", "2 findings in 3 files. Unread: 1.")
	lint(root, "--json").want(exitFindings, `"rule": "route-retry"`, `"rule": "unread"`)
}
