package registry

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

// field is one field of a step in a file. Parse, Format and Diff all work from
// the same table, so that they cannot disagree.
type field struct {
	name string
	// read sets the field from a file's value.
	read func(*pb.Agreement, *yaml.Node) error
	// show spells the value as a file does, or returns "" if it is not set.
	show func(*pb.Agreement) string
	// text marks a value that may need quotes.
	text bool
	// rare marks a switch that is listed only while it is on.
	rare bool
}

var fields = []field{
	textField("sender", (*pb.Agreement).GetSender, func(a *pb.Agreement, v string) { a.Sender = v }),
	textField("receiver", (*pb.Agreement).GetReceiver, func(a *pb.Agreement, v string) { a.Receiver = v }),
	textField("grpc", (*pb.Agreement).GetGrpc, func(a *pb.Agreement, v string) { a.Binding = &pb.Agreement_Grpc{Grpc: v} }),
	textField("http", (*pb.Agreement).GetHttp, func(a *pb.Agreement, v string) { a.Binding = &pb.Agreement_Http{Http: v} }),
	rare(switchField("function", (*pb.Agreement).GetFunction, func(a *pb.Agreement, on bool) {
		if on {
			a.Binding = &pb.Agreement_Function{Function: true}
		}
	})),
	rare(switchField("external", (*pb.Agreement).GetExternal, func(a *pb.Agreement, on bool) { a.External = on })),
	textField("parent", (*pb.Agreement).GetParent, func(a *pb.Agreement, v string) { a.Parent = v }),
	textField("id_field", (*pb.Agreement).GetIdField, func(a *pb.Agreement, v string) { a.IdField = v }),
	textField("id_header", (*pb.Agreement).GetIdHeader, func(a *pb.Agreement, v string) { a.IdHeader = v }),
	choiceField("send_key", (*pb.Agreement).GetSendKey, func(a *pb.Agreement, v pb.SendKey) { a.SendKey = v }),
	listField("match_headers", (*pb.Agreement).GetMatchHeaders, func(a *pb.Agreement, v []string) { a.MatchHeaders = v }),
	listField("ignore_fields", (*pb.Agreement).GetIgnoreFields, func(a *pb.Agreement, v []string) { a.IgnoreFields = v }),
	listField("passive", (*pb.Agreement).GetPassive, func(a *pb.Agreement, v []string) { a.Passive = v }),
	textField("note", (*pb.Agreement).GetNote, func(a *pb.Agreement, v string) { a.Note = v }),
	choiceField("owner", (*pb.Agreement).GetOwner, func(a *pb.Agreement, v pb.Owner) { a.Owner = v }),
	choiceField("mode", (*pb.Agreement).GetMode, func(a *pb.Agreement, v pb.Mode) { a.Mode = v }),
	choiceField("effects", (*pb.Agreement).GetEffects, func(a *pb.Agreement, v pb.Effects) { a.Effects = v }),
	switchField("generate_id", (*pb.Agreement).GetGenerateId, func(a *pb.Agreement, on bool) { a.GenerateId = on }),
	rare(switchField("refuse_duplicates", (*pb.Agreement).GetRefuseDuplicates, func(a *pb.Agreement, on bool) { a.RefuseDuplicates = on })),
	{
		name: "repeatable",
		read: func(a *pb.Agreement, n *yaml.Node) (err error) {
			if on, notSwitch := readSwitch(n); notSwitch == nil && on {
				return errors.New("say for how long, such as 24h or forever")
			} else if notSwitch == nil || yamldoc.IsNull(n) || strings.EqualFold(n.Value, "never") {
				return nil
			}
			a.Repeatable, err = readPeriod(n)
			return err
		},
		show: func(a *pb.Agreement) string { return showPeriod(a.GetRepeatable()) },
	},
	statusField("retry_on", (*pb.Agreement).GetRetryOn, func(a *pb.Agreement, v *pb.Statuses) { a.RetryOn = v }),
	statusField("not_applied_on", (*pb.Agreement).GetNotAppliedOn, func(a *pb.Agreement, v *pb.Statuses) { a.NotAppliedOn = v }),
	statusField("uncertain_on", (*pb.Agreement).GetUncertainOn, func(a *pb.Agreement, v *pb.Statuses) { a.UncertainOn = v }),
	newField("uncertain_as", (*pb.Agreement).GetUncertainAs, func(a *pb.Agreement, v string) { a.UncertainAs = v }, readText, strings.Clone),
	countField("max_attempts", (*pb.Agreement).GetMaxAttempts, func(a *pb.Agreement, v uint32) { a.MaxAttempts = v }),
	durationField("attempt_timeout", (*pb.Agreement).GetAttemptTimeout, func(a *pb.Agreement, v *durationpb.Duration) { a.AttemptTimeout = v }),
	durationField("backoff.initial",
		func(a *pb.Agreement) *durationpb.Duration { return a.GetBackoff().GetInitial() },
		func(a *pb.Agreement, v *durationpb.Duration) {
			a.Backoff = &pb.Backoff{Initial: v, Max: a.GetBackoff().GetMax()}
		}),
	durationField("backoff.max",
		func(a *pb.Agreement) *durationpb.Duration { return a.GetBackoff().GetMax() },
		func(a *pb.Agreement, v *durationpb.Duration) {
			a.Backoff = &pb.Backoff{Initial: a.GetBackoff().GetInitial(), Max: v}
		}),
	durationField("budget", (*pb.Agreement).GetBudget, func(a *pb.Agreement, v *durationpb.Duration) { a.Budget = v }),
	countField("max_rounds", (*pb.Agreement).GetMaxRounds, func(a *pb.Agreement, v uint32) { a.MaxRounds = v }),
	durationField("cooldown", (*pb.Agreement).GetCooldown, func(a *pb.Agreement, v *durationpb.Duration) { a.Cooldown = v }),
	newField("retry_ratio", func(a *pb.Agreement) *float64 { return cmp.Or(a, &pb.Agreement{}).RetryRatioPercent },
		func(a *pb.Agreement, v *float64) { a.RetryRatioPercent = v }, readPercent, showPercent),
	durationField("lease", (*pb.Agreement).GetLease, func(a *pb.Agreement, v *durationpb.Duration) { a.Lease = v }),
	durationField("run_timeout", (*pb.Agreement).GetRunTimeout, func(a *pb.Agreement, v *durationpb.Duration) { a.RunTimeout = v }),
	switchField("store_result",
		func(a *pb.Agreement) bool { return a.StoreResult == nil || a.GetStoreResult() },
		func(a *pb.Agreement, on bool) { a.StoreResult = &on }),
	durationField("keep_result", (*pb.Agreement).GetKeepResult, func(a *pb.Agreement, v *durationpb.Duration) { a.KeepResult = v }),
	newField("keep_log", (*pb.Agreement).GetKeepLog, func(a *pb.Agreement, v *pb.Period) { a.KeepLog = v }, readPeriod, showPeriod),
	textField("fingerprint_scheme", (*pb.Agreement).GetFingerprintScheme, func(a *pb.Agreement, v string) { a.FingerprintScheme = v }),
}

// fieldNamed takes only a name from the table.
func fieldNamed(name string) field {
	return fields[slices.IndexFunc(fields, func(f field) bool { return f.name == name })]
}

// stated returns the value to list for a, or "" if there is nothing to say.
func (f field) stated(a *pb.Agreement) string {
	if value := f.show(a); !f.rare || value != "false" {
		return value
	}
	return ""
}

func rare(f field) field {
	f.rare = true
	return f
}

func newField[T any](name string, get func(*pb.Agreement) T, set func(*pb.Agreement, T), read func(*yaml.Node) (T, error), show func(T) string) field {
	return field{
		name: name,
		read: func(a *pb.Agreement, n *yaml.Node) error {
			value, err := read(n)
			if err == nil {
				set(a, value)
			}
			return err
		},
		show: func(a *pb.Agreement) string { return show(get(a)) },
	}
}

// textField takes no value for an empty one, which lets a step drop what a
// merge key brought in.
func textField(name string, get func(*pb.Agreement) string, set func(*pb.Agreement, string)) field {
	return field{name: name, show: get, text: true, read: func(a *pb.Agreement, n *yaml.Node) error {
		value, err := readText(n)
		if errors.Is(err, errNoValue) {
			return nil
		}
		if err == nil {
			set(a, value)
		}
		return err
	}}
}

func switchField(name string, get func(*pb.Agreement) bool, set func(*pb.Agreement, bool)) field {
	return newField(name, get, set, readSwitch, strconv.FormatBool)
}

func listField(name string, get func(*pb.Agreement) []string, set func(*pb.Agreement, []string)) field {
	return newField(name, get, set, readList, func(items []string) string {
		if len(items) == 0 {
			return ""
		}
		quoted := make([]string, len(items))
		for i, item := range items {
			quoted[i] = yamlText(item)
		}
		return "[" + strings.Join(quoted, ", ") + "]"
	})
}

func statusField(name string, get func(*pb.Agreement) *pb.Statuses, set func(*pb.Agreement, *pb.Statuses)) field {
	return newField(name, get, set, readStatuses, func(s *pb.Statuses) string {
		if s == nil {
			return ""
		}
		return "[" + strings.Join(s.GetNames(), ", ") + "]"
	})
}

func choiceField[E enum.Enum](name string, get func(*pb.Agreement) E, set func(*pb.Agreement, E)) field {
	read := func(n *yaml.Node) (E, error) {
		text, _ := readText(n) // a list, or no value, is no choice either
		var words []string
		for _, choice := range enum.Values[E]() {
			if enum.Normalize(text) == enum.Normalize(enum.Word(choice)) {
				return choice, nil
			}
			words = append(words, enum.Word(choice))
		}
		if text == "" {
			return 0, fmt.Errorf("give exactly one of %s", strings.Join(words, " and "))
		}
		return 0, fmt.Errorf("%s is not known; give exactly one of %s", ident.Quote(text), strings.Join(words, " and "))
	}
	return newField(name, get, set, read, func(choice E) string {
		if !enum.Known(choice) {
			return ""
		}
		return enum.Word(choice)
	})
}

func countField(name string, get func(*pb.Agreement) uint32, set func(*pb.Agreement, uint32)) field {
	return newField(name, get, set, readCount, func(count uint32) string {
		if count == 0 {
			return ""
		}
		return strconv.FormatUint(uint64(count), 10)
	})
}

func durationField(name string, get func(*pb.Agreement) *durationpb.Duration, set func(*pb.Agreement, *durationpb.Duration)) field {
	return newField(name, get, set, readDuration, showDuration)
}

func showDuration(d *durationpb.Duration) string {
	if d == nil {
		return ""
	}
	return duration.Format(d.AsDuration())
}

func showPeriod(p *pb.Period) string {
	if p.GetForever() {
		return "forever"
	}
	return showDuration(p.GetDuration())
}

func showPercent(percent *float64) string {
	if percent == nil {
		return ""
	}
	return strconv.FormatFloat(*percent, 'f', -1, 64) + "%"
}
