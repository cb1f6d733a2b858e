package protocol

import pb "github.com/retryledger/retryledger/gen/retryledger/v1"

// EffectsField is the one field that only a step's claimant must understand.
const EffectsField = "effects"

// DuplicatesField is the one field that only a step's [Opener] must understand.
const DuplicatesField = "refuse_duplicates"

// laterFields are the agreement's fields that release 1 lacked, and that change
// what a client must send or read. A client that ignored one would be unsafe.
var laterFields = []struct {
	name string
	// set reports a value other than the default.
	set func(*pb.Agreement) bool
}{
	{"uncertain_on", func(a *pb.Agreement) bool { return len(a.GetUncertainOn().GetNames()) > 0 }},
	{"uncertain_as", func(a *pb.Agreement) bool { return a.GetUncertainAs() != "" }},
	{"id_header", func(a *pb.Agreement) bool { return a.GetIdHeader() != "" }},
	{"match_headers", func(a *pb.Agreement) bool { return len(a.GetMatchHeaders()) > 0 }},
	{"send_key", func(a *pb.Agreement) bool { return a.GetSendKey() == pb.SendKey_SEND_KEY_AS_IS }},
	{EffectsField, func(a *pb.Agreement) bool { return a.GetEffects() == pb.Effects_EFFECTS_GUARDED }},
	{DuplicatesField, (*pb.Agreement).GetRefuseDuplicates},
	// Release 1 had these three, but not on such steps.
	{"id_field", func(a *pb.Agreement) bool { return a.GetHttp() != "" && a.GetIdField() != "" }},
	{"ignore_fields", func(a *pb.Agreement) bool { return a.GetHttp() != "" && len(a.GetIgnoreFields()) > 0 }},
	{"generate_id", func(a *pb.Agreement) bool { return FromAnyone(a) && a.GetGenerateId() }},
}

// Needs names the fields that a client must understand to act on step a. A
// client sends the names that its own release finds, and the ledger compares
// them with the ones that it finds.
func Needs(a *pb.Agreement) []string {
	var names []string
	for _, field := range laterFields {
		if field.set(a) {
			names = append(names, field.name)
		}
	}
	return names
}
