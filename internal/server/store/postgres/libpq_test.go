package postgres

import (
	"crypto/tls"
	"fmt"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestLibpqSettingsAreKeptFromTheServer(t *testing.T) {
	t.Parallel()
	const settings = "&keepalives=1&keepalives_idle=30&keepalives_interval=0&keepalives_count=3&tcp_user_timeout=60000&client_encoding=auto" +
		"&fallback_application_name=books&gssencmode=disable&sslcompression=0&load_balance_hosts=disable&sslcrl=&ssl_min_protocol_version=TLSv1.2"
	direct := pgtest.DSN(t)
	byAddress := strings.Replace(pgtest.PgBouncer(t, direct), "127.0.0.1", "localhost", 1) + "&hostaddr=127.0.0.1"
	for _, dsn := range []string{direct, byAddress} {
		var name string
		must(t, openAt(t, dsn+settings).pool.QueryRow(t.Context(), "SHOW application_name").Scan(&name))
		if name != "books" {
			t.Errorf("the application's name is %q", name)
		}
	}
}

func TestLibpqSettingsReachEveryHost(t *testing.T) {
	config, err := ParseURL("postgres://a,b/ledger?sslmode=require&ssl_min_protocol_version=tlsv1.3")
	must(t, err)
	for _, c := range []*tls.Config{config.ConnConfig.TLSConfig, config.ConnConfig.Fallbacks[0].TLSConfig} {
		if c.MinVersion != tls.VersionTLS13 {
			t.Errorf("the lowest version is %s", tls.VersionName(c.MinVersion))
		}
	}

	config, err = ParseURL("postgres://localhost/ledger?sslmode=require&hostaddr=127.0.0.2")
	must(t, err)
	addrs, err := config.ConnConfig.LookupFunc(t.Context(), "localhost")
	if name := config.ConnConfig.TLSConfig.ServerName; fmt.Sprint(addrs) != "[127.0.0.2]" || err != nil || name != "localhost" {
		t.Errorf("it would dial %v (%v) as %q", addrs, err, name)
	}
}

func TestLibpqSettingThatCannotBeAppliedIsRefusedByName(t *testing.T) {
	for _, setting := range []string{
		"keepalives=hunter2", "keepalives_idle=-1", "tcp_user_timeout=1s", "ssl_min_protocol_version=SSLv3", "ssl_max_protocol_version=TLSv1.1",
		"gssencmode=require", "requiressl=1", "sslcrl=root.crl", "oauth_client_secret=hunter2", "load_balance_hosts=random",
		"hostaddr=localhost", "hostaddr=127.0.0.1&host=a,b", "hostaddr=127.0.0.1&host=/tmp",
	} {
		_, err := ParseURL("postgres://app:hunter2@localhost/ledger?" + setting)
		name, _, _ := strings.Cut(setting, "=")
		if text := fmt.Sprint(err); !strings.Contains(text, name) || strings.Contains(text, "hunter2") || Unreachable(err) {
			t.Errorf("%s: got %v", setting, err)
		}
	}
}
