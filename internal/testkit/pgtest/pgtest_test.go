package pgtest

import "testing"

func TestEachSchemaIsPrivateAndDropped(t *testing.T) {
	t.Parallel()
	var first string
	t.Run("use", func(t *testing.T) {
		first = DSN(t)
		Exec(t, first, "CREATE TABLE mine ()")
		Exec(t, DSN(t), "CREATE TABLE mine ()")
		Exec(t, PgBouncer(t, first), "SELECT FROM mine")
	})
	if first == "" {
		t.Skip("the subtest was skipped")
	}
	if err := holds(first, "current_schema() IS NULL"); err != nil {
		t.Errorf("the schema outlived its test: %v", err)
	}
}
